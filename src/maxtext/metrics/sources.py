"""Sums the cross-entropy by data source inside the step, and turns the sums into each source's loss."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.specs.loss import MOST_SOURCES

SOURCES = "sources"  # The entry of a step's stats that holds `by_source`, if its data is a mixture.
SIDE = math.isqrt(MOST_SOURCES)


def by_source(losses: Array, weights: Array, sources: Array) -> Array:
    """Returns [2, MOST_SOURCES]: each source's sum of losses, and of weights. All three arrays are [sequence, token].

    A matmul fills a square table of them, as a scatter would add in another order each time on a GPU.
    Sources beyond the table are left out.
    """
    rows, columns = (jax.nn.one_hot(digit, SIDE) for digit in jnp.divmod(sources, SIDE))
    values = jnp.stack([losses, weights], -1)[..., None] * rows[..., None, :]
    return jnp.einsum("stvr,stc->vrc", values, columns, precision="highest").reshape(2, MOST_SOURCES)


def source_losses(names: Sequence[str], stats: Mapping[str, Any]) -> dict[str, float]:
    """Returns the metric `data/NAME/loss` of each of the first MOST_SOURCES that has a target in the step."""
    if not stats["tokens"]:
        return {}
    losses, weights = stats.get(SOURCES) or ([stats["cross_entropy"]], [stats["divisor"]])
    return {f"data/{name}/loss": losses[n] / weights[n] for n, name in enumerate(names[:MOST_SOURCES]) if weights[n]}
