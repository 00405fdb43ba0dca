"""Lets the answers to a multiple-choice question share the question's tokens, in one sequence."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from maxtext.kernels.attention import masked
from maxtext.layers.attention.keys import AttentionSpec

FEWEST_QUERIES, MOST_BLOCKS = 128, 16


class Branches(NamedTuple):
    """Divides each segment into a trunk, numbered 0, and branches that see only the trunk and themselves."""

    segments: Array  # [sequence, token], as are the other fields.
    numbers: Array
    positions: Array

    def attend(self, query: Array, key: Array, value: Array, layer: AttentionSpec, *options: Any) -> Array:
        """Computes attention in plain JAX, a block of queries at a time."""
        length, parts = query.shape[1], []
        size = max(FEWEST_QUERIES, -(-length // MOST_BLOCKS))
        for start in range(0, length, size):
            end = min(start + size, length)
            ours = Branches(*(array[:, start:end, None] for array in self))
            theirs = Branches(*(array[:, None, :end] for array in self))
            mask = (ours.segments == theirs.segments) & ((theirs.numbers == 0) | (ours.numbers == theirs.numbers))
            mask &= in_reach(ours.positions, theirs.positions, layer)
            parts.append(masked(query[:, start:end], key[:, :end], value[:, :end], mask, *options))
        return jnp.concatenate(parts, axis=1)


def in_reach(queries: Array, keys: Array, layer: AttentionSpec) -> Array:
    """Returns whether the causal mask and the layer's window let queries at these positions see these keys."""
    if not layer.window:
        return keys <= queries
    near = queries // layer.window == keys // layer.window if layer.chunked else queries - keys < layer.window
    return (keys <= queries) & near
