"""Measures the residual stream after each sublayer, for the layers' metrics and to find where a step diverged."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.layers.statistics import StepTotals, TokenSum
from maxtext.models.aux import Aux, Reported

ACTIVATIONS = "<activations>"  # The name under which layers report `StreamSquares`.


class StreamSquares(TokenSum):
    """Sums the stream's mean square over the real tokens. Rows have a column for each of the model's roles."""

    per_token = False

    def summary(self, rows: Array, step: StepTotals) -> dict[str, Any]:
        return {"squares": rows.sum(1), "tokens": step.tokens.sum()}


def measured(roles: Sequence[str], streams: Mapping[str, Any], real: Array) -> Aux:
    """Returns a layer's statistic from the stream after each role that it has. `real` is False on padding."""
    squares = [_mean_square(streams[role]) if role in streams else jnp.zeros(real.shape) for role in roles]
    sums = jnp.where(real[:, None], jnp.stack(squares, 1), 0).sum(2)
    return {ACTIVATIONS: Reported(sums, StreamSquares())}


def _mean_square(stream: Any) -> Array:
    """Returns the mean square [sequence, token] over all of a stream's floating-point arrays."""
    arrays = [x for x in jax.tree.leaves(jax.lax.stop_gradient(stream)) if jnp.issubdtype(x.dtype, jnp.floating)]
    sums = [jnp.square(x.astype(jnp.float32)).sum(range(2, x.ndim)) for x in arrays]
    return sum(sums[1:], sums[0]) / sum(x.size // sums[0].size for x in arrays)
