"""The choices that change speed and memory but not the maths, made for the target device. Explicit settings win."""

import math
from dataclasses import dataclass

from maxtext.configs.checks import divisors
from maxtext.configs.schema import Speed
from maxtext.errors import InputError
from maxtext.specs import remat
from maxtext.specs.model import ModelSpec

CPU_TOKENS_PER_PASS = 512  # Activations of about this many tokens stay in cache.
CPU_ACTIVATION_BYTES = 2**31  # Above this, a CPU recomputes layers as accelerators do.
CPU_UNROLLED_LAYERS = 8  # Unrolled layers run faster, but compile in time proportional to their number.
LOGITS_PER_TILE = {"cpu": 2**24, "gpu": 2**28, "tpu": 2**28}
MIN_TOKENS_PER_TILE = 256  # Every tile reads and writes the whole gradient of the output matrix.


@dataclass(frozen=True)
class SplashTiles:
    sizes: tuple[tuple[str, int], ...]  # Under the library's names.
    layouts: tuple[tuple[str, str], ...]
    fused_backward: bool

    @property
    def multiple(self) -> int:
        """Rows are padded to a multiple of this."""
        return math.lcm(*(size for _, size in self.sizes))


@dataclass(frozen=True)
class Tuning:
    platform: str
    attention: str  # "dot_product", "blocked", "splash" or "cudnn"
    splash: SplashTiles | None
    scan_layers: bool
    remat_policy: str
    kept: remat.Kept | None
    rows_per_pass: int  # Of each device.
    loss_tiles: int | None  # None: the plain loss.

    def __str__(self) -> str:
        loss = f"loss in {self.loss_tiles} tile(s)" if self.loss_tiles else "plain loss"
        layers = "scanned" if self.scan_layers else "unrolled"
        return (
            f"{self.attention} attention, {loss}, {layers} layers, remat_policy={self.remat_policy}, "
            f"rows_per_pass={self.rows_per_pass}"
        )


def tune(config: Speed, model: ModelSpec, platform: str) -> Tuning:
    on_cpu, length = platform == "cpu", config.max_target_length
    rows = config.rows_per_pass or int(config.per_device_batch_size)
    if on_cpu and not config.rows_per_pass:
        rows = max(size for size in divisors(rows) if size == 1 or size * length <= CPU_TOKENS_PER_PASS)

    policy: str = config.remat_policy
    if policy == "auto":
        activation_bytes = 4 * rows * length * len(model.layers) * (12 * model.emb_dim + 4 * model.mlp_dim)
        policy = "none" if on_cpu and activation_bytes <= CPU_ACTIVATION_BYTES else "full"

    scan_layers = config.scan_layers
    if scan_layers is None:
        scan_layers = not on_cpu or len(model.layers) > CPU_UNROLLED_LAYERS

    tiles = config.num_vocab_tiling
    if tiles is None:
        tokens = max(LOGITS_PER_TILE[platform] // model.vocab_size, MIN_TOKENS_PER_TILE)
        tiles = max(-(-rows * length // tokens), 1)
    attention = _attention(config, model, platform)
    return Tuning(
        platform=platform,
        attention=attention,
        splash=_splash_tiles(config, model) if attention == "splash" else None,
        scan_layers=scan_layers,
        remat_policy=policy,
        kept=remat.kept(policy, config),
        rows_per_pass=rows,
        loss_tiles=None if config.num_vocab_tiling == 1 else tiles,
    )


def _attention(config: Speed, model: ModelSpec, platform: str) -> str:
    obstacles = _cudnn_obstacles(config, model, platform)
    if config.attention in ("autoselected", "flash") and platform == "tpu":
        return "splash"
    if config.attention == "autoselected":
        return "blocked" if obstacles else "cudnn"
    if config.attention == "flash" and platform != "gpu":
        return "blocked"
    if config.attention in ("flash", "cudnn_flash_jax"):
        if obstacles:
            raise InputError(f"attention={config.attention} needs {'; '.join(obstacles)}. Use attention=autoselected.")
        return "cudnn"
    return config.attention


def _splash_tiles(config: Speed, model: ModelSpec) -> SplashTiles:
    length = -(-config.max_target_length // 128) * 128
    # Larger tiles run faster, until they overflow on-chip memory or mostly cover masked scores.
    largest = 1024 if length >= 4096 and model.head_dim <= 128 and model.dtype == "bfloat16" else 512
    default = max(size for size in range(128, largest + 1, 128) if length % size == 0)
    sizes = {}
    for name in ("q", "kv", "q_dkv", "kv_dkv", *(() if config.sa_use_fused_bwd_kernel else ("q_dq", "kv_dq"))):
        size = sizes[f"block_{name}"] = min(getattr(config, f"sa_block_{name}") or default, length)
        if length % size:
            raise InputError(f"sa_block_{name}={size} must divide the row of {length} tokens. Use {default} or auto.")
    for name in ("kv", "kv_dkv"):
        outer, given = sizes[f"block_{name}"], getattr(config, f"sa_block_{name}_compute")
        inner = sizes[f"block_{name}_compute"] = min(given, length) if given else math.gcd(outer, 512)
        if outer % inner:
            raise InputError(f"sa_block_{name}_compute={given} must divide sa_block_{name}={outer}. Change one.")
    layouts = tuple((f"{name}_layout", getattr(config, f"sa_{name}_layout")) for name in "qkv")
    return SplashTiles(tuple(sizes.items()), layouts, config.sa_use_fused_bwd_kernel)


def _cudnn_obstacles(config: Speed, model: ModelSpec, platform: str) -> list[str]:
    needs = {
        "a GPU": platform == "gpu",
        "dtype=bfloat16": model.dtype == "bfloat16",
        "a head_dim that is a multiple of 8, up to 128": model.head_dim % 8 == 0 and model.head_dim <= 128,
        "an even max_target_length": config.max_target_length % 2 == 0,
        "attn_logits_soft_cap=0": model.attention_cap is None,
    }
    return [need for need, met in needs.items() if not met]
