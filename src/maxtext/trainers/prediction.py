"""The loss of multi-token prediction. At position i, the layer of depth k reads token i + k and predicts the next."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from maxtext.data.batch import Batch
from maxtext.kernels.cross_entropy import cross_entropy
from maxtext.models.transformer import Transformer


def later(rows: Batch, values: Array, steps: int) -> Array:
    """At each position, the value so many positions on in the same document, and otherwise 0."""

    def shifted(x: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, steps)])[..., steps:]

    if rows.segments is None:
        return shifted(values)
    return jnp.where(shifted(rows.segments) == rows.segments, shifted(values), jnp.zeros((), values.dtype))


def count(batch: Batch, depth: int) -> Array:
    """Of the targets of all MTP layers together."""
    return sum((later(batch, batch.loss_mask, steps).sum() for steps in range(1, depth + 1)), jnp.zeros((), jnp.int32))


def summed_loss(model: Transformer, rows: Batch, states: Sequence[Array]) -> Array:
    """Over those targets. `states` are the layers' outputs, after their final norms."""
    total = jnp.zeros(())
    for steps, hidden in enumerate(states, start=1):
        targets, weights = later(rows, rows.targets, steps), later(rows, rows.loss_mask, steps) * rows.weight[:, None]
        sums = cross_entropy(hidden, model.output_matrix, targets, weights, 0.0, model.spec.logits_cap, model.target)
        total += sums.objective
    return total
