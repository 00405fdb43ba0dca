"""Estimates what this trainer's own GPU step moves outside matmuls, and how many kernels it launches.

The terms are those that `train_compile` reports. The counts were read from programs compiled for H100s.
"""

from typing import NamedTuple

from maxtext.layers.stacks import part_of
from maxtext.planner.workload import Workload
from maxtext.specs.model import MIXER

# Times that a token's activations are read or written in a layer, forward and backward.
RESIDUAL_STREAM = 30  # With two norms.
POST_NORM = 8
CARRIED = 12  # For whatever passes between layers beside one residual stream.
HIDDEN_UNITS = {1: 5, 2: 9}  # By the number of the MLP's activations.
QUERIES_AND_KEYS, QK_NORM, ATTENTION_OUTPUT = 6, 6, 2
DISPATCHED, EXCHANGED = 8, 5  # The second adds to the first under expert parallelism.
DELTA_RULE = {True: 50, False: 100}  # Of its keys and values, by whether the decay is a scalar.
GATHERED_TOKENS = 32  # Of the residual stream, for each device of the tensor axes.
SAVED_COPIES = 2  # Of what the remat policy keeps, for each reason that XLA has to copy it.
RECOMPUTED = 1.35  # A factor on all of those, and on the launches, where the MLP is recomputed.

# Bytes.
LOGIT = 6
DISTILLED_LOGIT = 18  # Further, as the loss reads the logits of both models three times.
WEIGHT = {False: 16, True: 24}  # For its casts and its gradient in a micro-batch, by whether it is sharded.
OUTPUT_WEIGHT = 12  # For each micro-batch. The whole matrix is gathered.
GATHERED_EXPERT = 14  # For the transposes of each weight that a device computes with, in each micro-batch.
ACCUMULATION, ZEROED_GRADIENT = 12, 4
UPDATE = 40  # AdamW's, with the norms of the gradient and the weights.

# Launches.
LAYER, ROUTED_LAYER, DELTA_RULE_LAYER, STEP = 92, 100, 190, 150


class Kernels(NamedTuple):
    """One device's traffic outside matmuls, and its kernel launches, in one step."""

    bytes_in_micro_batches: float  # Forward and backward.
    bytes_in_update: float
    launches: float
    bytes_in_ngram_tables: float = 0.0

    @property
    def bytes(self) -> float:
        return self.bytes_in_micro_batches + self.bytes_in_update + self.bytes_in_ngram_tables


def own_kernels(job: Workload) -> Kernels | None:
    """Returns None for another trainer, and on a TPU."""
    if not job.training.own_step or job.chip.platform != "gpu":
        return None
    shape, model, steps = job.shape, job.shape.model, job.training.grad_accum_steps
    delta_share = (
        sum(each.part.letter == "K" for layer in model.layers for each in layer.sublayers if each.role == MIXER)
        / shape.layers
    )
    layers, stored = steps * job.stage_layers * job.training.layer_work, job.sharded(job.state_ranks["weights"])

    moved = layers * job.tokens * job.activation_bytes * _elements(job, delta_share)
    moved += steps * job.tokens * model.vocab_size * (LOGIT + DISTILLED_LOGIT * bool(shape.frozen)) / job.ways["pp"]
    moved += steps * model.vocab_size * model.emb_dim * OUTPUT_WEIGHT / job.ways["tp"]
    moved += steps * stored * (WEIGHT[job.ways["fsdp"] > 1] + ACCUMULATION * (steps > 1) * job.gradient_share)
    moved += steps * job.held[1] * GATHERED_EXPERT
    update = UPDATE * job.sharded(job.state_ranks["optimizer"]) * job.training.trained_share
    launches = layers * (LAYER + ROUTED_LAYER * shape.routed_share + DELTA_RULE_LAYER * delta_share)
    launches = STEP + launches * (RECOMPUTED if "mlpwi_1" in job.recomputed else 1)
    return Kernels(moved, update, launches, ngram_table_bytes(job))


def step_kernels(job: Workload) -> Kernels | None:
    """Returns `own_kernels` with the forward pass of each frozen model, which is a third of its training."""
    if not (own := own_kernels(job)):
        return None
    frozen = [kernels for each in job.frozen if (kernels := own_kernels(each))]
    return own._replace(
        bytes_in_micro_batches=own.bytes_in_micro_batches + sum(each.bytes_in_micro_batches for each in frozen) / 3,
        launches=own.launches + sum(each.launches for each in frozen) / 3,
    )


def ngram_table_bytes(job: Workload) -> float:
    """Returns a step's traffic for the gradient and the update of the n-gram tables, which cover every row."""
    if job.training.adapters:  # The tables are frozen.
        return 0.0
    passes = job.parallelism.pipeline_passes
    return job.ngram_weights * (UPDATE + passes * (ZEROED_GRADIENT + ACCUMULATION * (passes > 1)))


def _elements(job: Workload, delta_share: float) -> float:
    """Returns the numbers that a token reads and writes in the mean layer."""
    shape, model = job.shape, job.shape.model
    four_norms = model.post_mlp_norm and "pre_mlp_norm" in model.norms
    total: float = (RESIDUAL_STREAM + (2 * POST_NORM if four_norms else 0)) * model.emb_dim
    total += CARRIED * (shape.carry_width - model.emb_dim)
    total += HIDDEN_UNITS[len(model.activations)] * shape.widths["mlpwi_1"]
    attention = (QUERIES_AND_KEYS + QK_NORM * bool(model.qk_norm)) * (model.query_heads + model.kv_heads)
    attention = attention * model.head_dim + ATTENTION_OUTPUT * model.query_heads * model.value_dim
    mixers = [part_of(model, each) for layer in model.layers for each in layer.sublayers if each.role == MIXER]
    stated = [elements for part in mixers if (elements := part.moved_elements()) is not None]
    total += ((len(mixers) - len(stated)) / shape.layers - delta_share) * attention + sum(stated) / shape.layers
    total -= RESIDUAL_STREAM / 2 * model.emb_dim * sum(len(each.sublayers) == 1 for each in model.layers) / shape.layers
    total += (DISPATCHED + EXCHANGED * (job.ways["ep"] > 1)) * shape.dispatched
    if delta := model.delta:
        total += delta_share * DELTA_RULE[delta.scalar_decay] * delta.heads * (delta.key_dim + delta.value_dim)
    if job.ways["tp"] > 1:
        total += GATHERED_TOKENS * job.ways["tp"] * model.emb_dim
    if job.remat:
        saved = shape.carry_width + sum(shape.kept_widths.get(name, 0) for name in job.remat.device)
        total += SAVED_COPIES * saved * sum([shape.longest_period > 1, job.training.sums_replicas_once])
    return total * (RECOMPUTED if "mlpwi_1" in job.recomputed else 1)
