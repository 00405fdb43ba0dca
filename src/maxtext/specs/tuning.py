"""The choices that change speed and memory but not the maths, made for the target device. Explicit settings win."""

from maxtext import registry
from maxtext.configs.fields import divisors
from maxtext.configs.schema import Config, Speed
from maxtext.errors import InputError
from maxtext.layers.stacks import residual_of, stacks
from maxtext.specs import remat, splits
from maxtext.specs.hardware import Chip
from maxtext.specs.kernels import KernelRequest, Quantization, Tuning
from maxtext.specs.layout import BATCH_AXES, TOKENS, Layout
from maxtext.specs.loss import loss_tiles
from maxtext.specs.model import ModelSpec

CPU_MICRO_BATCH_TOKENS = 512  # Their activations stay in cache.
PIPELINE_TOKENS = 2**14  # In a micro-batch: enough work to hide the gathering of FSDP's weights.
CPU_TOKENS_PER_EXPERT = 256  # Enough to fill its tiles.
CPU_ACTIVATION_BYTES = 2**31  # Above this, a CPU recomputes layers as accelerators do.
CPU_UNROLLED_LAYERS = 8  # Unrolled layers run faster, but compile in time proportional to their number.


def tune(
    config: Config,
    model: ModelSpec,
    platform: str,
    sequences_at_once: int = 1,
    layout: Layout | None = None,
    cores: int = 1,
    chip: Chip | None = None,
    has_tokamax: bool = True,
) -> Tuning:
    """Chooses the micro-batch, the remat policy and each part's kernels for a job on this platform.

    A micro-batch holds a multiple of `sequences_at_once`. Without a `layout`, the job has one device.
    Tokamax's kernels are chosen only for a known `chip`.
    """
    if layout is None:
        batch = int(config.sequences_per_device)
        layout = Layout((1, 1, 1), (1, 1, 1), batch, batch, batch)
    splits.check(config, model, layout)
    on_cpu, length = platform == "cpu", config.max_target_length // layout.size(*TOKENS)
    sizes = _micro_batch_sizes(config, layout, sequences_at_once)
    if layout.size("stage") > 1:
        tokens = CPU_MICRO_BATCH_TOKENS if on_cpu else PIPELINE_TOKENS
        sequences, pipeline = splits.best_pipeline(config, model, layout, sizes, tokens // config.max_target_length)
    else:
        sequences, pipeline = _micro_batch_size(config, model, layout, on_cpu, sizes, cores), None
    repeated = layout.size("data") > 1 and (
        bool(pipeline) or sequences * layout.size(*BATCH_AXES) < layout.global_batch
    )
    mappable = not config.has_te_recipe and config.attention != "cudnn_flash_te"

    policy: str = config.remat_policy
    if policy == "auto":
        hidden = model.moe.top_k * (model.moe.mlp_dim + model.emb_dim) if model.moe else model.mlp_dim
        activation_bytes = 4 * sequences * length * len(model.layers) * (12 * model.emb_dim + 4 * hidden)
        policy = "none" if on_cpu and activation_bytes * max(cores // 2, 1) <= CPU_ACTIVATION_BYTES else "full"

    scan_layers = config.scan_layers
    if scan_layers is None:
        scan_layers = not on_cpu or len(model.layers) > CPU_UNROLLED_LAYERS

    tiles = config.num_vocab_tiling or loss_tiles(
        sequences // layout.size("stage") * length, model.vocab_size, platform
    )
    methods = (getattr(config, f"{operand}_quantization_calibration_method") for operand in ("weight", "act", "bwd"))
    tuning = Tuning(
        platform=platform,
        scan_layers=scan_layers,
        remat_policy=policy,
        remat=remat.policy_of(policy, config),
        rows_per_pass=sequences,
        loss_tiles=None if config.num_vocab_tiling == 1 else tiles,
        tiles_span_sequences=config.vocab_tiling_seq_major,
        context=splits.context_strategy(config, model, layout),
        pipeline=pipeline,
        quantization=Quantization(config.quantization, *(method.replace(" ", "") for method in methods)),
        overlap="ring" if config.use_collective_matmul else config.te_overlap,
        max_segments=config.max_segments_per_seq,
        cores=cores,
        sums_replicas_once=repeated and mappable,
    )
    request = KernelRequest(config, layout, platform, chip, has_tokamax)
    if request.suits_tokamax and not has_tokamax and model.dtype == "bfloat16":
        tuning = tuning.with_remark(
            "Tokamax has faster kernels for this GPU. Install the cuda extra, under Python 3.12 or later"
        )
    for part in (*stacks(model).values(), residual_of(model)):
        with registry.plugin_errors():
            tuning = part.tuned(tuning, request)
    for remark in splits.remarks(pipeline, model):
        tuning = tuning.with_remark(remark)
    if repeated and not mappable:
        tuning = tuning.with_remark("with Transformer Engine, gradients cross the data axis in every micro-batch")
    return tuning


def _micro_batch_sizes(config: Speed, layout: Layout, sequences_at_once: int) -> list[int]:
    """Returns the numbers of sequences that a device's micro-batch can have, in rising order."""
    ways, stages = layout.size(*BATCH_AXES), layout.size("stage")
    sizes = divisors(layout.micro_batch // ways)
    whole = [size for size in sizes if size * ways % sequences_at_once == 0 and size % stages == 0]
    if config.rows_per_pass and config.rows_per_pass not in whole:
        groups = "split a group of load_balance_group_seqs, or " if sequences_at_once > 1 else ""
        raise InputError(
            f"rows_per_pass={config.rows_per_pass} would {groups}share out a device's {whole[-1]} sequences unevenly "
            f"between micro-batches or a pipeline's stages. Use one of {whole}."
        )
    return [config.rows_per_pass] if config.rows_per_pass else whole


def _micro_batch_size(
    config: Speed, model: ModelSpec, layout: Layout, on_cpu: bool, whole: list[int], cores: int
) -> int:
    if config.rows_per_pass or not on_cpu:
        return whole[-1]
    routed = CPU_TOKENS_PER_EXPERT * model.moe.experts // model.moe.top_k if model.moe else 0
    tokens = max(CPU_MICRO_BATCH_TOKENS, routed) * layout.size(*TOKENS)
    whole = [size for size in whole if layout.global_batch // size % cores == 0]
    return max(size for size in whole if size == whole[0] or size * config.max_target_length <= tokens)
