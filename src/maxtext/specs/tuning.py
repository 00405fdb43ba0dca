"""The choices that change speed and memory but not the maths, made for the target device. Explicit settings win."""

import math
from dataclasses import dataclass

from maxtext.configs.checks import divisors
from maxtext.configs.schema import Speed
from maxtext.errors import InputError
from maxtext.specs import remat
from maxtext.specs.model import ModelSpec

CPU_TOKENS_PER_PASS = 512  # Their activations stay in cache. With experts, it is the tokens that each one gets.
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
    experts: str | None  # "plain", "looped tiles", "batched tiles" or "megablox"
    delta_chunk: int  # 0: no delta attention.
    scan_layers: bool
    remat_policy: str
    kept: remat.Kept | None
    rows_per_pass: int  # Of each device.
    loss_tiles: int | None  # None: the plain loss.
    tiles_span_rows: bool

    def __str__(self) -> str:
        loss = f"loss in {self.loss_tiles} tile(s)" if self.loss_tiles else "plain loss"
        layers = "scanned" if self.scan_layers else "unrolled"
        experts = f", {self.experts} for experts" if self.experts else ""
        delta = f", KDA in chunks of {self.delta_chunk}" if self.delta_chunk else ""
        return (
            f"{self.attention} attention{delta}{experts}, {loss}, {layers} layers, remat_policy={self.remat_policy}, "
            f"rows_per_pass={self.rows_per_pass}"
        )


def tune(config: Speed, model: ModelSpec, platform: str, devices: int = 1, rows_at_once: int = 1) -> Tuning:
    """A pass over all `devices` must hold a multiple of `rows_at_once` rows."""
    on_cpu, length = platform == "cpu", config.max_target_length
    whole = [size for size in divisors(int(config.per_device_batch_size)) if size * devices % rows_at_once == 0]
    rows = config.rows_per_pass or whole[-1]
    if rows not in whole:
        raise InputError(f"rows_per_pass={rows} would split a group of load_balance_group_seqs. Use one of {whole}.")
    if on_cpu and not config.rows_per_pass:
        tokens = CPU_TOKENS_PER_PASS * (model.moe.experts // model.moe.top_k if model.moe else 1)
        rows = max(size for size in whole if size == whole[0] or size * length <= tokens)

    policy: str = config.remat_policy
    if policy == "auto":
        hidden = model.moe.top_k * (model.moe.mlp_dim + model.emb_dim) if model.moe else model.mlp_dim
        activation_bytes = 4 * rows * length * len(model.layers) * (12 * model.emb_dim + 4 * hidden)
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
        experts=_experts(config, model, platform) if model.moe else None,
        delta_chunk=config.kda_chunk_size if model.delta else 0,
        scan_layers=scan_layers,
        remat_policy=policy,
        kept=remat.kept(policy, config),
        rows_per_pass=rows,
        loss_tiles=None if config.num_vocab_tiling == 1 else tiles,
        tiles_span_rows=config.vocab_tiling_seq_major,
    )


def _experts(config: Speed, model: ModelSpec, platform: str) -> str:
    if not config.sparse_matmul and model.routing.capacity_factor is None:
        return "plain"
    if config.megablox or (config.megablox is None and platform == "tpu"):
        if platform == "gpu":
            raise InputError("megablox=true is a TPU kernel. Set megablox=auto.")
        return "megablox"
    return "looped tiles" if platform == "cpu" else "batched tiles"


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
