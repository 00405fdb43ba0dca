"""The choices that change speed and memory but not the maths, made for the target device. Explicit settings win."""

import math
from dataclasses import dataclass, replace

from maxtext.configs.fields import divisors
from maxtext.configs.schema import Speed
from maxtext.errors import InputError
from maxtext.layers.attention.spec import head_dims
from maxtext.specs import kernels, remat, splits
from maxtext.specs.delta import delta_chunk, delta_kernel
from maxtext.specs.hardware import Chip
from maxtext.specs.layout import ROWS, TOKENS, Layout
from maxtext.specs.loss import loss_tiles
from maxtext.specs.model import ModelSpec

CPU_TOKENS_PER_PASS = 512  # Their activations stay in cache.
PIPELINE_TOKENS = 2**14  # In a micro-batch: enough work to hide the gathering of FSDP's weights.
CPU_TOKENS_PER_EXPERT = 128  # Enough to fill its tiles.
CPU_ACTIVATION_BYTES = 2**31  # Above this, a CPU recomputes layers as accelerators do.
CPU_UNROLLED_LAYERS = 8  # Unrolled layers run faster, but compile in time proportional to their number.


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
class Quantization:
    """The one choice here that does change the maths."""

    name: str = ""
    weights: str = "absmax"  # How each operand's range is found.
    activations: str = "absmax"
    gradients: str = "absmax"

    @property
    def by_transformer_engine(self) -> bool:
        return self.name.startswith("te_")

    @property
    def of_experts(self) -> "Quantization":
        """Routed experts do not go through Transformer Engine, so under its recipes they take the nearest of Qwix."""
        if not self.by_transformer_engine:
            return self
        return replace(self, name="" if self.name == "te_no_quant" else "fp8_full")


@dataclass(frozen=True)
class Tuning:
    platform: str
    attention: str  # "dot_product", "blocked", "splash", "tokamax", "cudnn" or "cudnn_te"
    splash: SplashTiles | None
    experts: str | None  # "plain", "looped tiles", "batched tiles", "tokamax" or "megablox"
    delta_chunk: int  # 0: no delta attention.
    scan_layers: bool
    remat_policy: str
    kept: remat.RematPolicy | None
    rows_per_pass: int  # Of each device, with those that share its rows.
    loss_tiles: int | None  # None: the plain loss.
    tiles_span_rows: bool
    context: str = ""  # See `splits.context_strategy`.
    pipeline: splits.Pipeline | None = None
    quantization: Quantization = Quantization()
    overlap: str = ""  # Of the tensor axes' transfers: "ring", or Transformer Engine's "mlp" or "full".
    max_segments: int = -1
    cores: int = 1
    delta_kernel: str = "chunked"  # Or "tokamax", or "mosaic".
    exchange: str = "padded"  # How expert parallelism sends tokens within a node. Or "ragged".
    remarks: tuple[str, ...] = ()
    sums_replicas_once: bool = False  # The data axis adds up gradients after all passes, and not in each.
    expert_nodes: int = 1  # The nodes or slices that the expert axis spans.

    @property
    def uses_transformer_engine(self) -> bool:
        return self.quantization.by_transformer_engine or self.attention == "cudnn_te"

    def __str__(self) -> str:
        loss = f"loss in {self.loss_tiles} tile(s)" if self.loss_tiles else "plain loss"
        layers = "scanned" if self.scan_layers else "unrolled"
        experts = f", {self.experts} for experts" if self.experts else ""
        delta = f", delta rule in chunks of {self.delta_chunk}" if self.delta_chunk else ""
        delta += {"tokamax": " by Tokamax", "mosaic": " by Mosaic GPU"}.get(self.delta_kernel, "")
        routed = self.quantization.of_experts.name if self.experts else ""
        more = {
            f"passes on {self.cores} cores": self.cores > 1,
            f"context by {self.context}": self.context,
            str(self.pipeline): self.pipeline,
            "ragged all-to-all": self.exchange == "ragged",
            f"experts on {self.expert_nodes} nodes": self.expert_nodes > 1,
            f"{self.quantization.name} projections": self.quantization.name,
            f"{routed} routed experts": routed,
            f"{self.overlap} overlap": self.overlap,
        }
        choices = (
            f"{self.attention} attention{delta}{experts}, {loss}, {layers} layers, remat_policy={self.remat_policy}, "
            f"rows_per_pass={self.rows_per_pass}{''.join(f', {text}' for text, used in more.items() if used)}"
        )
        return "\n".join((choices, *self.remarks))


def tune(
    config: Speed,
    model: ModelSpec,
    platform: str,
    devices: int = 1,
    rows_at_once: int = 1,
    layout: Layout | None = None,
    cores: int = 1,
    chip: Chip | None = None,
    has_tokamax: bool = True,
) -> Tuning:
    """A pass must hold a multiple of `rows_at_once` rows. Without a `layout`, the `devices` only split the batch.

    Tokamax's kernels are chosen only for a known `chip`.
    """
    if layout is None:
        batch = devices * int(config.per_device_batch_size)
        layout = Layout((devices, 1, 1), (1, 1, 1), batch, batch, batch)
    splits.check(config, model, layout)
    on_cpu, length = platform == "cpu", config.max_target_length // layout.size(*TOKENS)
    sizes = _pass_sizes(config, layout, rows_at_once)
    if layout.size("stage") > 1:
        tokens = CPU_TOKENS_PER_PASS if on_cpu else PIPELINE_TOKENS
        rows, pipeline = splits.best_pipeline(config, model, layout, sizes, tokens // config.max_target_length)
    else:
        rows, pipeline = _rows_per_pass(config, model, layout, on_cpu, sizes, cores), None
    repeated = layout.size("data") > 1 and (bool(pipeline) or rows * layout.size(*ROWS) < layout.global_batch)
    mappable = not config.quantization.startswith("te_") and config.attention != "cudnn_flash_te"
    remarks = ("with Transformer Engine, gradients cross the data axis in every pass",) * (repeated and not mappable)

    policy: str = config.remat_policy
    if policy == "auto":
        hidden = model.moe.top_k * (model.moe.mlp_dim + model.emb_dim) if model.moe else model.mlp_dim
        activation_bytes = 4 * rows * length * len(model.layers) * (12 * model.emb_dim + 4 * hidden)
        policy = "none" if on_cpu and activation_bytes * max(cores // 2, 1) <= CPU_ACTIVATION_BYTES else "full"

    scan_layers = config.scan_layers
    if scan_layers is None:
        scan_layers = not on_cpu or len(model.layers) > CPU_UNROLLED_LAYERS

    tiles = config.num_vocab_tiling or loss_tiles(rows // layout.size("stage") * length, model.vocab_size, platform)
    context = splits.context_strategy(config, model, layout)
    device = kernels.Device(platform, chip, has_tokamax)
    attention = kernels.attention(config, model, device, context)
    methods = (getattr(config, f"{operand}_quantization_calibration_method") for operand in ("weight", "act", "bwd"))
    return Tuning(
        platform=platform,
        attention=attention,
        splash=_splash_tiles(config, model, layout.size("context") if "gather" in context else 1)
        if attention == "splash"
        else None,
        experts=kernels.experts(config, model, device, layout),
        delta_chunk=delta_chunk(config, model, on_cpu),
        scan_layers=scan_layers,
        remat_policy=policy,
        kept=remat.kept(policy, config),
        rows_per_pass=rows,
        loss_tiles=None if config.num_vocab_tiling == 1 else tiles,
        tiles_span_rows=config.vocab_tiling_seq_major,
        context=context,
        pipeline=pipeline,
        quantization=Quantization(config.quantization, *(method.replace(" ", "") for method in methods)),
        overlap="ring" if config.use_collective_matmul else config.te_overlap,
        max_segments=config.max_segments_per_seq,
        cores=cores,
        delta_kernel=delta_kernel(config, model, chip, has_tokamax) if model.delta else "chunked",
        exchange=kernels.exchange(config, device, layout),
        remarks=kernels.remarks(config, model, device, layout, attention) + splits.remarks(pipeline, model) + remarks,
        sums_replicas_once=repeated and mappable,
        expert_nodes=kernels.expert_nodes(device, layout),
    )


def _pass_sizes(config: Speed, layout: Layout, rows_at_once: int) -> list[int]:
    """The rows that a pass can have, in rising order."""
    ways, stages = layout.size(*ROWS), layout.size("stage")
    whole = [size for size in divisors(layout.micro_batch // ways) if not size * ways % rows_at_once + size % stages]
    if config.rows_per_pass and config.rows_per_pass not in whole:
        groups = "split a group of load_balance_group_seqs, or " * (rows_at_once > 1)
        raise InputError(
            f"rows_per_pass={config.rows_per_pass} would {groups}share out a device's {whole[-1]} rows unevenly "
            f"between passes or a pipeline's stages. Use one of {whole}."
        )
    return [config.rows_per_pass] if config.rows_per_pass else whole


def _rows_per_pass(config: Speed, model: ModelSpec, layout: Layout, on_cpu: bool, whole: list[int], cores: int) -> int:
    if config.rows_per_pass or not on_cpu:
        return whole[-1]
    routed = CPU_TOKENS_PER_EXPERT * model.moe.experts // model.moe.top_k if model.moe else 0
    tokens = max(CPU_TOKENS_PER_PASS, routed) * layout.size(*TOKENS)
    whole = [size for size in whole if layout.global_batch // size % cores == 0]
    return max(size for size in whole if size == whole[0] or size * config.max_target_length <= tokens)


def _splash_tiles(config: Speed, model: ModelSpec, query_shards: int) -> SplashTiles:
    length = -(-config.max_target_length // query_shards // 128) * 128
    # Larger tiles run faster, until they overflow on-chip memory or mostly cover masked scores.
    largest = 1024 if length >= 4096 and max(head_dims(model)) <= 128 and model.dtype == "bfloat16" else 512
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
