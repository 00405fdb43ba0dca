"""The memory of the fullest device, at its peak."""

from dataclasses import dataclass
from typing import NamedTuple

from maxtext.planner.workload import Workload
from maxtext.specs.remat import ROUTES

GB = 1e9
# State is counted exactly. The rest depends on the compiler's schedule, so "fits" leaves this much of it spare.
MARGIN = 0.25
TPU_MARGIN = 0.55  # Further, where the counts cannot be checked without libtpu.
RESERVED = 0.02  # The share of a device's memory that is left for the runtime.


class Copies(NamedTuple):
    """How many copies of each buffer XLA's schedule holds at once, as `benchmarks/planner_memory.py` measures."""

    table: float  # In the loss: the gathered output matrix and its float32 gradient.
    logits: float  # One tile of logits.
    plain_logits: float
    gradients: float  # In a layer's backward pass, from here on.
    stage_gradients: float  # A pipeline sums those of its ticks.
    table_gradient: float
    weights: float  # A layer's, gathered, beyond those that share the activations' memory.
    experts: float  # The same for routed experts.
    exchanged_experts: float  # Expert parallelism sums gradients over its rounds.
    exchange: float  # Tokens on their way to other devices' experts, with capacity for an uneven load.
    activations: float
    muon: float  # In the update: beside the gradients.
    fetched: float  # Offloaded optimizer state, fetched from the host.
    period_stream: float = 0  # The residual stream, for each further layer of a scanned period,
    gathered_stream: float = 0  # and for each further device that it is gathered from.
    scratch: float = 1  # What a part says that it needs.
    far_exchange: float = 0  # Tokens on their way to the nodes of their experts, where those are several.
    moved_weights: float = 1  # A pipeline's weights, where they move to their stages.
    accumulated_table: float = 0  # With gradient accumulation, beyond `table`.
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
        moved_weights=0.4,
        accumulated_table=0.25,
        scattered_table=3.8,
        gathered_dispatch=5,
    ),
}


@dataclass(frozen=True)
class Memory:
    """A device's memory at its peak, in units of 1e9 bytes."""

    weights_gb: float = 0.0  # With those of frozen models.
    optimizer_gb: float = 0.0  # With master weights, and DiLoCo's outer state.
    gradients_gb: float = 0.0
    activations_gb: float = 0.0  # Saved for the backward pass.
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
        """The memory that must be free for the job to fit."""
        return self.with_usual_margin_gb


@dataclass(frozen=True)
class TpuMemory(Memory):
    """Memory with a TPU's wider margin.

    Its compiler has needed 1.8 times this working memory for FSDP over a whole pod, and 23 GiB for 14.6.
    """

    @property
    def with_margin_gb(self) -> float:
        return super().with_margin_gb + TPU_MARGIN * self.working_gb


@dataclass(frozen=True)
class TpuPipelineMemory(TpuMemory):
    """Memory with the margin of a TPU pipeline, which has needed 1.75 times all but the state: 64 GiB for 42."""

    @property
    def with_margin_gb(self) -> float:
        return super().with_margin_gb + TPU_MARGIN * (self.gradients_gb + self.activations_gb)


def memory(job: Workload) -> Memory:
    """Returns the peak memory of the fullest device."""
    training = job.training
    weights = _weight_bytes(job) + frozen_bytes(job)
    optimizer = optimizer_bytes(job)
    kept, on_host = kept_bytes(job)
    in_flight = _in_flight(job)
    host = on_host * in_flight
    if training.optimizer_offload:
        host, optimizer = host + optimizer, 0
    optimizer += _outer_bytes(job)
    kind = Memory
    if job.chip.platform == "tpu" and job.jax:
        kind = TpuPipelineMemory if job.ways["pp"] > 1 else TpuMemory
    return kind(*(size / GB for size in (weights, optimizer, *_at_peak(job, kept * in_flight), host)))


def checkpoint_bytes(job: Workload) -> float:
    """Returns the bytes of state that a device saves in a checkpoint, with any that it keeps on its host."""
    return _weight_bytes(job) + optimizer_bytes(job) + _outer_bytes(job)


def frozen_bytes(job: Workload) -> float:
    """Returns the bytes of a device's shards of the frozen models, which are held in the dtype of activations."""
    return sum(each.activation_bytes * each.stored_weights for each in job.frozen)


def state_bytes(optimizer: str, first: float, second: float, arrays: float | None = None) -> float:
    """Returns the bytes that an optimizer keeps for one weight, whose first and second moments would take so many.

    `arrays` is the number of arrays that a plug-in's optimizer states. Muon's figure is for the weights that it takes.
    """
    if arrays is not None:
        return arrays * second
    if optimizer.startswith("schedule_free"):  # Its state is float32, and has what rounding took from narrow weights.
        return 12 if second < 4 else 8
    return {"sgd": 0, "muon": first, "adam_pax": 2 * second}.get(optimizer, first + second)


def optimizer_bytes(job: Workload) -> float:
    """Returns the bytes of a device's optimizer state, with master weights and the moving average."""
    training = job.training
    first = training.first_moment_bytes if job.jax else 4
    second = training.weight_bytes if job.jax and not training.adapters else 4
    per_weight = state_bytes(training.optimizer, first, second, training.optimizer_arrays)
    if not job.jax and job.activation_bytes == 2:
        per_weight += 4  # Float32 master weights.
    if training.ema:
        per_weight += 4
    if training.adapters:
        return per_weight * training.optimized_adapters
    weights = job.sharded(job.state_ranks["optimizer"])
    held = per_weight * (weights + job.ngram_weights)
    if training.optimizer == "muon":  # Tables take AdamW, and so have a second moment too.
        held += second * (weights * job.shape.tables / (job.shape.total - job.shape.ngram_tables) + job.ngram_weights)
    return held * training.trained_share


def kept_bytes(job: Workload) -> tuple[float, float]:
    """Returns the bytes of activations that one micro-batch saves in a stage's layers, on the device and the host."""
    shape, token_layers = job.shape, job.tokens * job.stage_layers
    widths = shape.widths | (shape.kept_widths if job.jax else {}) | {"decoder_layer_input": shape.carry_width}
    for name in ("mlpwi_0", "mlpwi_1"):
        if widths[name]:
            widths[name] += (job.headroom - 1) * shape.routed_hidden
    if job.remat is None:
        if not job.jax:
            return token_layers * _all_activation_bytes(job), 0.0
        return token_layers * _residual_bytes(job) + job.stage_layers * sum(_layer_bytes(job)), 0.0
    unread = () if job.shape.model.post_mlp_norm else ("mlpwo",)
    device = {"decoder_layer_input", ROUTES, *job.remat.device}.difference(job.remat.host, unread)
    on_device, on_host = (sum(widths[name] for name in names) for names in (device, job.remat.host))
    return token_layers * job.activation_bytes * on_device, token_layers * job.activation_bytes * on_host


def _weight_bytes(job: Workload) -> float:
    """Returns the bytes of a device's shards of the trained model and its adapters."""
    width = job.training.weight_bytes if job.jax else job.activation_bytes
    return width * job.stored_weights + 4 * job.training.adapters


def _outer_bytes(job: Workload) -> float:
    """Returns the bytes of DiLoCo's outer state on a device."""
    if not job.parallelism.diloco_sync_period:
        return 0.0
    spread = job.sharded(job.dp) + job.ngram_weights / job.ways["diloco"]
    return 4 * spread + 4 * (spread if job.parallelism.diloco_bytes == 4 else job.stored_weights)


def _in_flight(job: Workload) -> float:
    """Returns the number of micro-batches whose activations a stage holds at once."""
    pp, virtual = job.ways["pp"], job.parallelism.virtual_stages
    if pp == 1:
        return 1
    if job.jax:
        return job.microbatches + (pp - 1) / virtual
    return min(job.microbatches, pp * (1 + (pp - 1) / (pp * virtual) if virtual > 1 else 1))


def _all_activation_bytes(job: Workload) -> float:
    """Returns the bytes of a token's activations in a layer, each counted once."""
    shape, model = job.shape, job.shape.model
    scores = 0 if job.training.flash_attention else 5 * model.query_heads * job.training.seq_length
    named = sum(shape.widths.values()) + shape.widths["mlpwi_1"] + 2 * model.emb_dim + 2 * shape.dispatched
    return job.activation_bytes * named + scores


def _residual_bytes(job: Workload) -> float:
    """Returns the bytes that JAX saves for a token in a scanned layer without remat.

    They include each norm's float32 intermediates, and each intermediate of the activation function.
    """
    widths, model = job.shape.widths, job.shape.model
    normed: float = model.emb_dim * (2 * model.pre_norm + model.post_attention_norm + model.post_mlp_norm)
    if model.qk_norm:
        normed += widths["query_proj"] + widths["key_proj"]
    return _all_activation_bytes(job) + 8 * normed + 3 * job.activation_bytes * widths["mlpwi_1"]


def _layer_bytes(job: Workload) -> tuple[float, float]:
    """Returns the bytes of the largest layer's gathered weights: all but the routed experts', and theirs."""
    other, routed = job.shape.largest_layer
    return job.activation_bytes * other / job.ways["tp"], job.activation_bytes * routed / job.expert_ways


def _at_peak(job: Workload, kept: float) -> tuple[float, float, float]:
    """Returns the bytes of gradients, saved activations and working memory, in the step's fullest phase."""
    training, parallelism = job.training, job.parallelism
    staged = 2 * job.ways["pp"] if training.ngrams_in_stages else 1  # A stage's copy of the table, and its gradient.
    all_weights = 4 * (job.sharded(job.state_ranks["gradients"]) + staged * job.ngram_weights)  # In float32.
    gradients = 4 * training.adapters or all_weights
    if not job.jax:  # FSDP holds this layer, the next and one gradient.
        gathered = 3 * sum(_layer_bytes(job)) if job.zero_stage == 3 else 0
        layer = gathered + job.tokens * _all_activation_bytes(job)
        return gradients, kept, max(layer, 1.5 * _logit_bytes(job))

    copies, pipelined = COPIES[job.chip.platform], job.ways["pp"] > 1
    if training.adapters:  # The output matrix is frozen, so no copy of it is a gradient.
        copies = copies._replace(table=copies.table / 2, table_gradient=0, accumulated_table=0, scattered_table=0)
    summed = gradients if parallelism.pipeline_passes > 1 else 0  # Accumulated over earlier micro-batches.
    if pipelined:
        if parallelism.virtual_stages > 1:
            summed += copies.moved_weights * all_weights
        kept += 4 * job.microbatches * _stream_bytes(job)  # The queues of its ends.
    stored = gradients if training.adapters else gradients * training.weight_bytes / 4
    own = stored * (copies.gradients + copies.stage_gradients if pipelined else copies.gradients)
    update = stored * (1 + copies.muon) if training.optimizer == "muon" else stored
    fetched = copies.fetched * optimizer_bytes(job) if training.optimizer_offload else 0
    return max(
        (summed, kept, _loss_working_bytes(job, copies)),
        (summed + own, kept, _backward_working_bytes(job, copies)),
        (update, 0, fetched),
        *((summed, kept, _forward_working_bytes(each, copies)) for each in job.frozen),
        key=sum,
    )


def _loss_working_bytes(job: Workload, copies: Copies) -> float:
    table = _table_bytes(job)
    logits = _logit_bytes(job) * (copies.logits if job.training.loss_tiles else copies.plain_logits)
    accumulated = copies.accumulated_table * table if job.parallelism.pipeline_passes > 1 else 0
    frozen = sum(_table_bytes(each) + _logit_bytes(each) + _stream_bytes(each) for each in job.frozen)
    return max(copies.table * table + logits + frozen, copies.scattered_table * table) + accumulated


def _forward_working_bytes(job: Workload, copies: Copies) -> float:
    """Returns the working memory of a frozen model's layer, which has no gradients and keeps no activations."""
    sent = job.headroom * job.ways["tp"] * copies.exchange / 2 if job.ways["ep"] > 1 else 0
    activations = job.tokens * (_all_activation_bytes(job) + sent * job.shape.dispatched * job.activation_bytes)
    return max(sum(_layer_bytes(job)) + activations, _table_bytes(job))


def _backward_working_bytes(job: Workload, copies: Copies) -> float:
    """Returns the working memory of one layer's backward pass."""
    shape, (other, routed), tp, ep = job.shape, _layer_bytes(job), job.ways["tp"], job.ways["ep"]
    weights = copies.weights * other + (copies.exchanged_experts if ep > 1 else copies.experts) * routed
    activations = job.tokens * (copies.activations * _all_activation_bytes(job) + copies.scratch * shape.scratch_bytes)
    streams = copies.period_stream * (shape.longest_period - 1) + copies.gathered_stream * (tp - 1)
    exchanged = job.headroom * tp * copies.exchange if ep > 1 else 0
    dispatches = exchanged + copies.gathered_dispatch * (tp - 1)
    sent = dispatches * shape.dispatched + copies.far_exchange * tp * job.training.expert_nodes * job.crossing_width
    activations += streams * _stream_bytes(job) + sent * job.tokens * job.activation_bytes
    return weights + copies.table_gradient * _table_bytes(job) + activations


def _table_bytes(job: Workload) -> float:
    """Returns the bytes of the gathered output matrix."""
    return job.activation_bytes * job.shape.model.vocab_size * job.shape.model.emb_dim / job.ways["tp"]


def _logit_bytes(job: Workload) -> float:
    """Returns the bytes of one tile of float32 logits. This trainer's stages divide all of a pipeline's sequences."""
    micro_batches = job.microbatches / job.ways["pp"] if job.jax and job.ways["pp"] > 1 else 1
    return 4 * job.tokens * micro_batches * job.shape.model.vocab_size / (job.training.loss_tiles or 1)


def _stream_bytes(job: Workload) -> float:
    """Returns the bytes of a micro-batch's residual stream, with anything else that passes between layers."""
    return job.tokens * job.shape.carry_width * job.activation_bytes
