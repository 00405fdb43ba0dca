"""Looks tokens up in a table that the mesh splits."""

import jax.numpy as jnp
from jax import Array, lax

from maxtext.parallel.rules import Rules


def embedded(table: Array, tokens: Array, rules: Rules) -> Array:
    """The tokens go to the table's parts, and their rows come back. So the table is never whole on a device.

    The compiler does the same for plain FSDP. It would gather the table over the tensor axes, and the tokens'
    gradients over replicas that add up their own.
    """
    if not rules.tensor and "data" not in rules.mapped:
        return table[tokens]
    stored = rules.weight("the embedding", table.shape, ("vocab", "embed")).spec
    by_row, by_column = ((axes,) if isinstance(axes, str) else axes or () for axes in [*stored, (), ()][:2])
    # Each axis that splits the vocabulary multiplies the rows that travel, so only the tensor axes go on doing so.
    by_row, others = (tuple(axis for axis in by_row if (axis in rules.tensor) == kept) for kept in (True, False))

    def local(tokens: Array, part: Array) -> Array:
        part = lax.all_gather(part, others, tiled=True) if others else part
        rows = lax.all_gather(tokens, by_column) if by_column else tokens
        if by_row:
            rows = lax.all_gather(rows, by_row) - len(part) * lax.axis_index(by_row)
        found = jnp.where(((rows >= 0) & (rows < len(part)))[..., None], part.at[rows].get(mode="clip"), 0)
        found = lax.psum_scatter(found, by_row) if by_row else found
        return lax.all_to_all(found, by_column, 0, 3, tiled=True)[0] if by_column else found

    return rules.local(local, [rules.stream, stored], rules.stream)(tokens, table)
