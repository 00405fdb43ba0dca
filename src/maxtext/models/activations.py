"""Measures each layer's output, for the layers' metrics and to find where a step diverged."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.layers.statistics import StepTotals, TokenSum
from maxtext.models.aux import Aux, Reported

ACTIVATIONS = "<activations>"  # The name under which layers report `MeanSquare`.


class MeanSquare(TokenSum):
    """Gives each layer's mean square over the step's real tokens."""

    def summary(self, rows: Array, step: StepTotals) -> dict[str, Any]:
        return {"sums": rows.sum((1, 2)), "tokens": step.tokens.sum()}


def measured(stream: Any, real: Array) -> Aux:
    """Returns a layer's statistic, over the floating-point arrays of its output stream. `real` is False on padding."""
    arrays = [x for x in jax.tree.leaves(jax.lax.stop_gradient(stream)) if jnp.issubdtype(x.dtype, jnp.floating)]
    sums = [jnp.square(x.astype(jnp.float32)).sum(range(2, x.ndim)) for x in arrays]
    by_sequence = jnp.where(real, sum(sums[1:], sums[0]), 0).sum(1, keepdims=True)
    return {ACTIVATIONS: Reported(by_sequence / sum(x.size // sums[0].size for x in arrays), MeanSquare())}
