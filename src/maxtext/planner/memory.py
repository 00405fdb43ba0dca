"""The memory of the fullest device, at its peak."""

from dataclasses import dataclass
from typing import NamedTuple

from maxtext.planner.job import Job

GB = 1e9
# State is counted exactly. The rest depends on the compiler's schedule, so "fits" leaves this much of it spare.
MARGIN = 0.25
TPU_MARGIN = 0.55  # Further, where the counts cannot be checked without libtpu.
RESERVED = 0.02  # Of the device's memory, for the runtime.


class Copies(NamedTuple):
    """How many of each thing XLA's schedule holds at once, as `benchmarks/planner_memory.py` shows."""

    table: float  # In the loss: the gathered output matrix and its float32 gradient.
    logits: float  # A tile of them.
    plain_logits: float
    gradients: float  # In a layer's backward pass, from here on.
    stage_gradients: float  # A pipeline sums those of its ticks.
    table_gradient: float
    weights: float  # A layer's, gathered, beyond those that share the activations' memory.
    experts: float  # The same for routed experts.
    exchanged_experts: float  # Expert parallelism sums gradients over its rounds.
    exchange: float  # Tokens on their way to other devices' experts, with the room for an uneven load.
    activations: float
    muon: float  # In the update: beside the gradients.
    fetched: float  # Of an optimizer's state on the host.
    period_stream: float = 0  # The residual stream, for each further layer of a scanned period,
    gathered_stream: float = 0  # and for each further device that it is gathered from.
    scratch: float = 1  # What a part says that it needs.
    far_exchange: float = 0  # Tokens on their way to the nodes of their experts, where those are several.
    dealt: float = 1  # A pipeline's weights, where they move to their stages.
    accumulated_table: float = 0  # With several passes, beyond `table`.
    scattered_table: float = 0  # After the loss, when no logits are left.
    gathered_dispatch: float = 0  # Under the tensor axes, a device sends the others' tokens to its experts too.


COPIES = {
    "tpu": Copies(
        table=2,
        logits=2.25,
        plain_logits=1.25,
        gradients=1,
        stage_gradients=1,
        table_gradient=0.75,
        weights=1.75,
        experts=1,
        exchanged_experts=6.25,
        exchange=3.8,
        far_exchange=4,
        activations=1.5,
        muon=1,
        fetched=1.25,
    ),
    "gpu": Copies(
        table=3,
        logits=1.65,
        plain_logits=2,
        gradients=1,
        stage_gradients=1.3,
        table_gradient=0.85,
        weights=0.65,
        experts=2.2,
        exchanged_experts=2.5,
        exchange=5.4,
        activations=1.5,
        muon=1,
        fetched=1.25,
        period_stream=5,
        gathered_stream=4.8,
        scratch=0.25,
        far_exchange=4,
        dealt=0.4,
        accumulated_table=0.25,
        scattered_table=3.8,
        gathered_dispatch=5,
    ),
}


@dataclass(frozen=True)
class Memory:
    """In 1e9 bytes."""

    weights_gb: float = 0.0
    optimizer_gb: float = 0.0  # With master weights, and DiLoCo's outer state.
    gradients_gb: float = 0.0
    activations_gb: float = 0.0  # Those that are kept for the backward pass.
    working_gb: float = 0.0  # One layer's or the loss's: gathered weights, their gradients, and activations.
    host_gb: float = 0.0  # Not on the device.

    @property
    def total_gb(self) -> float:
        return self.weights_gb + self.optimizer_gb + self.gradients_gb + self.activations_gb + self.working_gb

    @property
    def with_usual_margin_gb(self) -> float:
        return (self.total_gb + MARGIN * (self.total_gb - self.weights_gb - self.optimizer_gb)) / (1 - RESERVED)

    @property
    def with_margin_gb(self) -> float:
        """What must be free for the job to fit."""
        return self.with_usual_margin_gb


@dataclass(frozen=True)
class TpuMemory(Memory):
    """A TPU's compiler has needed 1.8 times this working memory for FSDP over a whole pod, and 23 GiB for 14.6."""

    @property
    def with_margin_gb(self) -> float:
        return super().with_margin_gb + TPU_MARGIN * self.working_gb


@dataclass(frozen=True)
class TpuPipelineMemory(TpuMemory):
    """And 1.75 times all but the state for a pipeline: 64 GiB for 42."""

    @property
    def with_margin_gb(self) -> float:
        return super().with_margin_gb + TPU_MARGIN * (self.gradients_gb + self.activations_gb)


def memory(job: Job) -> Memory:
    training, ranks = job.training, job.state_ranks
    weights = (training.weight_bytes if job.jax else job.activation_bytes) * job.sharded(ranks["weights"])
    optimizer = optimizer_bytes(job)
    kept, on_host = kept_bytes(job)
    in_flight = _in_flight(job)
    host = on_host * in_flight + optimizer * training.optimizer_offload
    optimizer = _outer_bytes(job) + (0 if training.optimizer_offload else optimizer)
    kind = (
        Memory if job.chip.platform != "tpu" or not job.jax else TpuPipelineMemory if job.ways["pp"] > 1 else TpuMemory
    )
    return kind(*(size / GB for size in (weights, optimizer, *_at_peak(job, kept * in_flight), host)))


def optimizer_bytes(job: Job) -> float:
    training = job.training
    first, second = (training.first_moment_bytes, training.weight_bytes) if job.jax else (4, 4)
    tables = job.shape.tables / job.shape.total
    each = {"muon": first + second * tables, "sgd": 0, "adamw": first + second, "adam_pax": 2 * second}
    free = 8 + 4 * (job.jax and training.weight_bytes < 4)
    masters = 4 * (not job.jax and job.activation_bytes == 2)
    own = None if training.optimizer_arrays is None else training.optimizer_arrays * second
    per_weight = (each.get(training.optimizer, free) if own is None else own) + masters + 4 * training.ema
    return per_weight * training.trained_share * job.sharded(job.state_ranks["optimizer"])


def kept_bytes(job: Job) -> tuple[float, float]:
    """What one micro-batch leaves in a stage's layers: on the device, and on the host."""
    shape, each = job.shape, job.tokens * job.stage_layers
    widths = shape.widths | (shape.kept_widths if job.jax else {}) | {"decoder_layer_input": shape.model.emb_dim}
    for name in ("mlpwi_0", "mlpwi_1"):
        widths[name] += bool(widths[name]) * (job.headroom - 1) * shape.routed_hidden
    if job.kept is None:
        gathered = job.stage_layers * sum(_layer_bytes(job))
        return each * _residuals(job) + gathered if job.jax else each * _everything(job), 0.0
    unread = () if job.shape.model.post_mlp_norm else ("mlpwo",)
    device = {"decoder_layer_input", *job.kept.device}.difference(job.kept.host, unread)
    on_device, on_host = (sum(widths[name] for name in names) for names in (device, job.kept.host))
    return each * job.activation_bytes * on_device, each * job.activation_bytes * on_host


def _outer_bytes(job: Job) -> float:
    if not job.parallelism.diloco_sync_period:
        return 0.0
    spread = job.sharded(job.dp)
    return 4 * spread + 4 * (spread if job.parallelism.diloco_bytes == 4 else job.sharded(job.state_ranks["weights"]))


def _in_flight(job: Job) -> float:
    """The micro-batches whose activations a stage holds at once."""
    pp, virtual = job.ways["pp"], job.parallelism.virtual_stages
    if pp == 1:
        return 1
    if job.jax:
        return job.microbatches + (pp - 1) / virtual
    return min(job.microbatches, pp * (1 + (pp - 1) / (pp * virtual) if virtual > 1 else 1))


def _everything(job: Job) -> float:
    """The bytes of a token's tensors in a layer, each counted once."""
    shape, model = job.shape, job.shape.model
    scores = 0 if job.training.flash_attention else 5 * model.query_heads * job.training.seq_length
    named = sum(shape.widths.values()) + shape.widths["mlpwi_1"] + 2 * model.emb_dim + 2 * shape.dispatched
    return job.activation_bytes * named + scores


def _residuals(job: Job) -> float:
    """What JAX keeps of a token in a scanned layer: each norm's float32 steps, and each step of the activation."""
    widths, model = job.shape.widths, job.shape.model
    normed: float = model.emb_dim * (2 * model.pre_norm + model.post_attention_norm + model.post_mlp_norm)
    normed += (widths["query_proj"] + widths["key_proj"]) * bool(model.qk_norm)
    return _everything(job) + 8 * normed + 3 * job.activation_bytes * widths["mlpwi_1"]


def _layer_bytes(job: Job) -> tuple[float, float]:
    """Of the largest layer's weights as they are multiplied: the others, and the routed ones."""
    other, routed = job.shape.largest_layer
    return job.activation_bytes * other / job.ways["tp"], job.activation_bytes * routed / job.expert_ways


def _at_peak(job: Job, kept: float) -> tuple[float, float, float]:
    """Gradients, kept activations and working memory, in whichever phase of the step needs most."""
    training, parallelism = job.training, job.parallelism
    gradients = 4 * job.sharded(job.state_ranks["gradients"])
    if not job.jax:  # FSDP holds this layer, the next and one gradient.
        layer = 3 * sum(_layer_bytes(job)) * (job.zero_stage == 3) + job.tokens * _everything(job)
        return gradients, kept, max(layer, 1.5 * _logit_bytes(job))

    copies, pipelined = COPIES[job.chip.platform], job.ways["pp"] > 1
    summed = gradients * (parallelism.pipeline_passes > 1)  # Over the passes so far.
    if pipelined:
        summed += copies.dealt * gradients * (parallelism.virtual_stages > 1)
        kept += 4 * job.microbatches * _stream_bytes(job)  # The queues of its ends.
    stored = gradients * training.weight_bytes / 4
    own = stored * (copies.gradients + copies.stage_gradients * pipelined)
    update = stored * (1 + copies.muon * (training.optimizer == "muon"))
    fetched = copies.fetched * optimizer_bytes(job) * training.optimizer_offload
    return max(
        (summed, kept, _in_the_loss(job, copies)),
        (summed + own, kept, _in_a_backward_pass(job, copies)),
        (update, 0, fetched),
        key=sum,
    )


def _in_the_loss(job: Job, copies: Copies) -> float:
    table = _table_bytes(job)
    logits = _logit_bytes(job) * (copies.logits if job.training.loss_tiles else copies.plain_logits)
    accumulated = copies.accumulated_table * table * (job.parallelism.pipeline_passes > 1)
    return max(copies.table * table + logits, copies.scattered_table * table) + accumulated


def _in_a_backward_pass(job: Job, copies: Copies) -> float:
    """Of one layer."""
    shape, (other, routed), tp, ep = job.shape, _layer_bytes(job), job.ways["tp"], job.ways["ep"]
    weights = copies.weights * other + (copies.exchanged_experts if ep > 1 else copies.experts) * routed
    activations = job.tokens * (copies.activations * _everything(job) + copies.scratch * shape.scratch_bytes)
    streams = copies.period_stream * (shape.longest_period - 1) + copies.gathered_stream * (tp - 1)
    dispatches = job.headroom * tp * copies.exchange * (ep > 1) + copies.gathered_dispatch * (tp - 1)
    sent = dispatches * shape.dispatched + copies.far_exchange * tp * job.training.expert_nodes * job.crossing_width
    activations += streams * _stream_bytes(job) + sent * job.tokens * job.activation_bytes
    return weights + copies.table_gradient * _table_bytes(job) + activations


def _table_bytes(job: Job) -> float:
    """Of the output matrix as it is multiplied."""
    return job.activation_bytes * job.shape.model.vocab_size * job.shape.model.emb_dim / job.ways["tp"]


def _logit_bytes(job: Job) -> float:
    """Of one tile, in float32. This trainer's stages share out the rows of a whole pass."""
    micro_batches = job.microbatches / job.ways["pp"] if job.jax and job.ways["pp"] > 1 else 1
    return 4 * job.tokens * micro_batches * job.shape.model.vocab_size / (job.training.loss_tiles or 1)


def _stream_bytes(job: Job) -> float:
    """Of a micro-batch's residual stream."""
    return job.tokens * job.shape.model.emb_dim * job.activation_bytes
