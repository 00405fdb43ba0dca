"""The time of a step, by what the busiest device spends it on."""

from dataclasses import dataclass, field

from maxtext.planner.adapters import adapts_experts
from maxtext.planner.communication import Communication
from maxtext.planner.constants import Constants
from maxtext.planner.kernels import LAYER, Kernels, ngram_table_bytes, own_kernels
from maxtext.planner.memory import GB, kept_bytes, optimizer_bytes
from maxtext.planner.shape import flops_per_token, step_flops_per_token
from maxtext.planner.workload import Workload

HOST_BYTES_PER_SECOND = 25e9  # PCIe 4, in each direction.
WEIGHT_BYTES_PER_MICRO_BATCH = 8  # A micro-batch reads each weight twice, and adds to its gradient.
UPDATE_BYTES = 32  # What Adam reads and writes for a weight.
HBM_EFFICIENCY = 0.9  # The share of the nominal rate that a large copy reaches.
FP32_SLOWDOWN = {"gpu": 2, "tpu": 1}  # By default a GPU multiplies float32 as TF32, and a TPU as bfloat16.


@dataclass(frozen=True)
class Throughput:
    """A job's predicted speed, and where a step's time goes."""

    step_time_s: float = 0.0
    tokens_per_second: float = 0.0
    tokens_per_second_per_chip: float = 0.0
    mfu: float = 0.0  # The model's FLOPs, as a fraction of the peak in its precision.
    pipeline_bubble: float = 0.0  # A fraction of the pipeline's time.
    seconds: dict[str, float] = field(default_factory=dict)  # They add up to the step.

    @property
    def bottleneck(self) -> str:
        """The name of what takes the most time, besides the model's own matmuls."""
        return max((name for name in self.seconds if name != "matmuls"), key=self.seconds.__getitem__, default="")


def throughput(job: Workload, traffic: Communication, constants: Constants) -> tuple[Throughput, Communication]:
    """Returns the job's speed, and `traffic` with its exposed time filled in."""
    own = own_kernels(job)
    seconds, head = _compute_seconds(job, own, constants)
    for frozen in job.frozen:  # A forward pass is a third of the work.
        forward = sum(_compute_seconds(frozen, own_kernels(frozen), constants)[0].values()) / 3
        seconds["frozen models"] = seconds.get("frozen models", 0) + forward
    busy, steps, pp = sum(seconds.values()), job.training.grad_accum_steps, job.ways["pp"]

    def exposed_time(transfer: float, work: float) -> float:
        """Returns how much a transfer adds to the time of the work that it overlaps."""
        n, longer = constants.overlap_sharpness, max(work, transfer)
        return longer * (1 + (min(work, transfer) / longer) ** n) ** (1 / n) - work

    window = busy if job.jax else busy / steps  # The last backward pass, and the next forward one.
    exposed = {
        "tp": constants.tensor_exposed * traffic.tp.seconds,
        "cp": traffic.cp.seconds if job.jax else exposed_time(traffic.cp.seconds, seconds["attention"]),
        "ep": traffic.ep.seconds * (1 if job.jax else constants.expert_exposed),
        "pp": traffic.pp.seconds if job.jax else exposed_time(traffic.pp.seconds, busy),
        "fsdp": exposed_time(traffic.fsdp.seconds, busy),
        "dp": traffic.dp.seconds if job.training.sums_replicas_once else exposed_time(traffic.dp.seconds, window),
        "diloco": traffic.diloco.seconds / (2 if job.training.overlaps_syncs else 1),  # Only sending surely overlaps.
    }
    offloaded = 2 * steps * kept_bytes(job)[1] / HOST_BYTES_PER_SECOND
    state = 2 * optimizer_bytes(job) / HOST_BYTES_PER_SECOND if job.training.optimizer_offload else 0
    idle = (pp - 1) / (job.parallelism.virtual_stages * job.microbatches)
    in_pipeline = busy + sum(exposed[axis] for axis in ("tp", "cp", "ep", "pp"))
    in_pipeline += exposed["fsdp"] - head if job.jax else 0
    seconds |= {f"{axis} transfers": time for axis, time in exposed.items()}
    seconds |= {"host offload": exposed_time(offloaded, busy) + state, "pipeline bubble": idle * in_pipeline}
    seconds["optimizer"] = _update_seconds(job, own, constants)
    seconds["n-gram table"] = ngram_table_bytes(job) / (HBM_EFFICIENCY * job.chip.hbm_gb_per_s * GB)

    time = sum(seconds.values())
    rate, frozen_models = job.tokens_per_step / time, tuple(each.model for each in job.shape.frozen)
    flops = step_flops_per_token(job.shape.model, frozen_models, job.training.seq_length)
    result = Throughput(
        step_time_s=time,
        tokens_per_second=rate,
        tokens_per_second_per_chip=rate / job.cluster.chips,
        mfu=rate * flops / (job.cluster.devices * _peak(job) * 1e12),
        pipeline_bubble=idle / (1 + idle),
        seconds={cause: part for cause, part in seconds.items() if part > time * 1e-9},
    )
    by_axis = {axis: getattr(traffic, axis)._replace(exposed_seconds=exposed[axis]) for axis in exposed}
    return result, Communication(**by_axis)


def _peak(job: Workload) -> float:
    """Returns a device's peak TFLOP/s in the job's precision."""
    chip = job.chip
    return {"fp8": chip.fp8_tflops, "int8": chip.int8_tflops}.get(job.training.precision) or chip.bf16_tflops


def _rates(job: Workload, constants: Constants) -> tuple[float, float]:
    """Returns the FLOP/s of large matmuls: unquantized ones, and those of the projections."""
    chip = job.chip
    if chip.platform == "tpu":
        plain = narrow = constants.tpu_256_matmul if chip.mxu_side > 128 else constants.tpu_128_matmul
    else:
        share = constants.gpu_matmul if chip.throttles else constants.unthrottled_gpu_matmul
        share *= chip.power_share**constants.power_exponent
        plain, narrow = share * chip.best_matmul, share * chip.best_8_bit_matmul
    rate = 1e12 * plain * chip.bf16_tflops / (FP32_SLOWDOWN[chip.platform] if job.training.precision == "fp32" else 1)
    return rate, 1e12 * narrow * _peak(job) if _peak(job) > chip.bf16_tflops else rate


def _compute_seconds(job: Workload, own: Kernels | None, constants: Constants) -> tuple[dict[str, float], float]:
    """Returns a step's compute seconds by cause, and how many of them go to the output matrix and the loss."""
    shape, model, training, pp = job.shape, job.shape.model, job.training, job.ways["pp"]
    plain, projecting = _rates(job, constants)
    hbm, tokens = job.chip.hbm_gb_per_s * GB, job.tokens * training.grad_accum_steps
    visits = tokens * job.stage_layers * training.layer_work  # Pairs of a token and a layer.

    # Our kernels widen 8-bit operands again, and our tiles do not.
    widened = (
        training.experts in ("tokamax", "megablox") if training.experts else job.jax and job.chip.platform == "gpu"
    )
    routed_rate = constants.grouped_matmul * (plain if widened else projecting)
    if training.experts == "plain" and model.moe:  # Every expert takes every token.
        routed_rate = projecting * model.moe.top_k / model.moe.experts
    all_weights = sum(shape.weights.values())
    forward = 2 * visits * ((all_weights - shape.routed_weights) / projecting + shape.routed_weights / routed_rate)
    again = sum(shape.weights.get(name, 0) for name in job.recomputed) / all_weights
    scores = flops_per_token(model, training.seq_length).attention / shape.layers
    scores *= 1 if training.flash_attention else 2  # Nothing skips the masked half.
    attention = (
        visits * scores / (plain * (constants.attention if training.flash_attention > 1 else constants.early_attention))
    )

    # A stage with fewer layers than the others has room for the output matrix.
    has_equal_stages = shape.layers % pp == 0
    head_share = 1 / pp if job.jax else float(has_equal_stages)
    logit_seconds = 0 if own else 4 * constants.activation_passes / hbm
    head = head_share * tokens * model.vocab_size * (6 * model.emb_dim / plain + logit_seconds)
    cast_passes = constants.cast_passes if training.precision in ("fp8", "int8") else 0
    passes = constants.activation_passes + cast_passes
    moved = passes * (sum(shape.widths.values()) + 4 * model.emb_dim) + constants.dispatch_passes * shape.dispatched
    moved *= visits * job.activation_bytes * (1 + again / 3)
    moved += training.grad_accum_steps * WEIGHT_BYTES_PER_MICRO_BATCH * sum(job.held)
    launches = (
        training.grad_accum_steps * job.stage_layers * (1 + shape.routed_share) if job.chip.platform == "gpu" else 0
    )
    memory_bound = moved / hbm + launches * constants.launch_seconds
    if own:
        casts = cast_passes * sum(shape.widths.values())
        memory_bound = (own.bytes_in_micro_batches + casts * visits * job.activation_bytes) / (HBM_EFFICIENCY * hbm)
        memory_bound += own.launches * constants.launch_seconds / LAYER
    spared = 0.0  # LoRA computes no gradient of a frozen matrix, but for the experts that it merges.
    if model.lora:
        spared = forward - (2 * visits * shape.routed_weights / routed_rate if adapts_experts(model) else 0)
        head -= head_share * tokens * model.vocab_size * 2 * model.emb_dim / plain
    seconds = {
        "matmuls": 3 * forward + head - spared,
        "attention": attention,
        "recomputation": again * forward + (attention / 3 if "context" in job.recomputed else 0),
        "memory-bound work": memory_bound,
    }
    return seconds, head


def _update_seconds(job: Workload, own: Kernels | None, constants: Constants) -> float:
    weights = job.sharded(job.state_ranks["optimizer"]) * job.gradient_share
    # Five Newton-Schulz iterations, of up to three matmuls each.
    orthogonalising = (
        30 * job.shape.model.emb_dim / _rates(job, constants)[0] if job.training.optimizer == "muon" else 0
    )
    moved = own.bytes_in_update / HBM_EFFICIENCY if own else weights * UPDATE_BYTES
    return moved / (job.chip.hbm_gb_per_s * GB) + weights * orthogonalising
