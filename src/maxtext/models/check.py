"""Lists the trials of a model's kernels: each part's own, and those of the projections and the loss."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels import cross_entropy, projection
from maxtext.kernels.trial import Arrays, Trial, TrialJob, batch_shape, for_matmuls, narrow_width, noise, stored
from maxtext.layers.stacks import all_parts
from maxtext.specs.layout import TENSOR


def trials(job: TrialJob) -> Iterator[Trial]:
    """Yields each distinct trial once."""
    yield from {trial.name: trial for part, _ in all_parts(job.spec) for trial in part.trials(job)}.values()
    if job.tuning.quantization.name or job.tuning.overlap:
        yield projection_trial(job)
    if job.tuning.loss_tiles:
        yield loss_trial(job, job.tuning.loss_tiles)


def projection_trial(job: TrialJob) -> Trial:
    target, draw, tolerance = for_matmuls(job)
    rules, tuning, batch = target.rules, target.tuning, batch_shape(job, 128)
    width, hidden = narrow_width(job), 512 * job.layout.size(*TENSOR)
    axes = {"up": ("embed", "mlp"), "down": ("mlp", "embed")}

    def operands(keys: Iterator[Array]) -> Arrays:
        shapes = {"up": (width, hidden), "down": (hidden, width)}
        return {
            "x": rules.place_stream(draw(next(keys), (*batch, width))).astype(job.spec.dtype),
            "hidden": rules.place(draw(next(keys), (*batch, hidden)), *rules.wide).astype(job.spec.dtype),
        } | {name: stored(target, draw(next(keys), shapes[name]), axes[name]) for name in axes}

    def kernel(x: Array, hidden: Array, up: Array, down: Array) -> Any:
        amax = jnp.zeros(3) if tuning.quantization.name == "te_fp8_delayedscaling" else None
        return (
            projection.project_all(x, [projection.ProjectionWeight(up, axes["up"], "mlpwi_1", amax)], target),
            projection.project_all(hidden, [projection.ProjectionWeight(down, axes["down"], "mlpwo", amax)], target),
        )

    def reference(x: Array, hidden: Array, up: Array, down: Array) -> Any:
        return rules.place_stream(x @ rules.place(up)), rules.place_stream(hidden @ rules.place(down))

    name, settings = f"{tuning.quantization.name} projections".strip(), []
    if tuning.overlap:
        name += f" with {tuning.overlap} overlap"
        settings.append("use_collective_matmul=false" if tuning.overlap == "ring" else "te_comm_gemm_overlap=disabled")
    if tuning.quantization.name:
        settings.append('quantization=""')
    avoid = " or ".join(settings)
    return Trial(name, avoid, operands, kernel, reference, tuple(axes), draw, tolerance)


def loss_trial(job: TrialJob, tiles: int) -> Trial:
    spec, z_weight, cap = job.spec, job.config.z_loss_multiplier, job.spec.logits_cap
    target = replace(job.target, tuning=replace(job.tuning, loss_tiles=min(tiles, 3)))
    rules, batch, width = target.rules, batch_shape(job, 128), narrow_width(job)
    ways = job.layout.size(*TENSOR)
    vocab = 512 * ways + spec.vocab_size % ways  # The tensor axes split it if they split the job's.

    def operands(keys: Iterator[Array]) -> Arrays:
        spread = jnp.where(jnp.arange(batch[1])[:, None] % 4, 2, cap / 2) if cap else 2  # Of the logits.
        return {
            "hidden": rules.place_stream(spread * noise(next(keys), (*batch, width))).astype(spec.head_dtype),
            "table": stored(target, noise(next(keys), (vocab, width)) * width**-0.5, ("vocab", "embed")),
        }

    def labels() -> tuple[Array, Array]:
        numbers = rules.place_stream(jnp.arange(math.prod(batch)).reshape(batch))
        return numbers * 37 % vocab, numbers % 7 / 4

    def kernel(hidden: Array, table: Array) -> Array:
        return cross_entropy.cross_entropy(hidden, table, *labels(), z_weight, cap, target).objective

    def reference(hidden: Array, table: Array) -> Array:
        (targets, weights), logits = labels(), rules.place_stream(hidden @ rules.place(table).T)
        logits = cap * jnp.tanh(logits / cap) if cap else logits
        log_partition, picked = jax.nn.logsumexp(logits, -1), (logits * jax.nn.one_hot(targets, vocab)).sum(-1)
        return (weights * (log_partition - picked + z_weight * log_partition**2)).sum()

    return Trial("tiled loss", "num_vocab_tiling=1", operands, kernel, reference, ("table",))
