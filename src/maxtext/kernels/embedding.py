"""Looks tokens up in a table that the mesh splits."""

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.parallel.rules import Rules


def embedded(table: Array, tokens: Array, rules: Rules) -> Array:
    """Where the tensor axes split the vocabulary, the compiler alone would gather all of it on every device."""
    if not rules.tensor or len(table) % rules.size(rules.tensor):
        return table[tokens]

    def local(tokens: Array, part: Array) -> Array:
        rows = tokens - len(part) * jax.lax.axis_index(rules.tensor)
        found = jnp.where(((rows >= 0) & (rows < len(part)))[..., None], part.at[rows].get(mode="clip"), 0)
        return jax.lax.psum_scatter(found, rules.tensor, scatter_dimension=1, tiled=True)

    whole = jax.P(*rules.wide[:2])
    return rules.with_weights(local, [whole], rules.stream, [(table, ("vocab", "embed"))], table.dtype)(tokens)
