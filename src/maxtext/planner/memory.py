"""The memory of the fullest device, at its peak."""

from dataclasses import dataclass

from maxtext.planner.job import Job

GB = 1e9
# State is counted exactly. The rest depends on the compiler's schedule, so "fits" leaves this much of it spare.
MARGIN = 0.25
RESERVED = 0.02  # Of the device's memory, for the runtime.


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
    def with_margin_gb(self) -> float:
        return (self.total_gb + MARGIN * (self.total_gb - self.weights_gb - self.optimizer_gb)) / (1 - RESERVED)


def memory(job: Job) -> Memory:
    training, ranks = job.training, job.state_ranks
    weights = (training.weight_bytes if job.jax else job.activation_bytes) * job.sharded(ranks["weights"])
    optimizer = optimizer_bytes(job)
    kept, on_host = kept_bytes(job)
    in_flight = _in_flight(job)
    host = on_host * in_flight + optimizer * training.optimizer_offload
    optimizer = _outer_bytes(job) + (0 if training.optimizer_offload else optimizer)
    return Memory(*(size / GB for size in (weights, optimizer, *_at_peak(job, kept * in_flight), host)))


def optimizer_bytes(job: Job) -> float:
    training = job.training
    first, second = (training.first_moment_bytes, training.weight_bytes) if job.jax else (4, 4)
    tables = job.shape.tables / job.shape.total
    each = {"muon": first + second * tables, "sgd": 0, "adamw": first + second, "adam_pax": 2 * second}
    free = 8 + 4 * (job.jax and training.weight_bytes < 4)
    masters = 4 * (not job.jax and job.activation_bytes == 2)
    return (each.get(training.optimizer, free) + masters) * job.sharded(job.state_ranks["optimizer"])


def kept_bytes(job: Job) -> tuple[float, float]:
    """What one micro-batch leaves in a stage's layers: on the device, and on the host."""
    widths, each = job.shape.widths | {"decoder_layer_input": job.shape.model.emb_dim}, job.tokens * job.stage_layers
    if job.kept is None:
        return each * _everything(job), 0.0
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
    """The bytes of a token in a layer that recomputes nothing."""
    shape, model = job.shape, job.shape.model
    scores = 0 if job.training.flash_attention else 5 * model.query_heads * job.training.seq_length
    named = sum(shape.widths.values()) + shape.widths["mlpwi_1"] + 2 * model.emb_dim + 2 * shape.dispatched
    return job.activation_bytes * named + scores


def _at_peak(job: Job, kept: float) -> tuple[float, float, float]:
    """Gradients, kept activations and working memory, in whichever phase of the step needs most."""
    shape, model, size = job.shape, job.shape.model, job.activation_bytes
    gradients = 4 * job.sharded(job.state_ranks["gradients"])
    layer = shape.largest_layer[0] / job.ways["tp"] + shape.largest_layer[1] / job.expert_ways
    table = model.vocab_size * model.emb_dim / job.ways["tp"]
    logits = job.tokens * model.vocab_size / (job.training.loss_tiles or 1)
    gathered = 3 * size * layer * (job.zero_stage == 3)
    return gradients, kept, max(gathered + job.tokens * _everything(job), (size + 4) * logits + table * 0)
