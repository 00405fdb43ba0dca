"""Adds up vectors by row in a fixed order, so that a GPU gives the same bits in every run."""

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from maxtext.parallel.rules import Rules

SMALLEST_BLOCK, LARGEST_BLOCK = 8, 128  # The number of sorted vectors that one matmul adds up.


def on_gpus(rules: Rules) -> bool:
    """Returns whether the mesh's devices are GPUs, where XLA's own scatter would add in any order."""
    return isinstance(rules.mesh, Mesh) and rules.mesh.devices.flat[0].platform == "gpu"


def segment_sum(values: Array, rows: Array, count: int) -> Array:
    """Computes `jax.ops.segment_sum` of vectors as [count, width], adding them in a fixed order."""
    return added_to_rows(jnp.zeros((count, values.shape[-1]), values.dtype), values, rows)


def added_to_rows(table: Array, values: Array, rows: Array) -> Array:
    """Adds vectors to their rows of table [count, width] in a fixed order. Those of rows out of range are dropped.

    Sorting makes a run of each row's values. The last of a run gets its sum, and is the only one that is scattered.
    """
    count, width = table.shape
    rows, order = lax.sort_key_val(jnp.where(rows < 0, count, rows).ravel(), jnp.arange(rows.size))
    sums = _running_sums(values.reshape(-1, width).at[order].get(mode="clip").astype(jnp.float32), rows)
    last = (rows != jnp.append(rows[1:], count)) & (rows < count)
    places = jnp.where(last, rows, count + jnp.arange(len(rows)))
    return table.at[places].add(sums.astype(table.dtype), unique_indices=True, mode="drop")


def _running_sums(values: Array, rows: Array) -> Array:
    """Returns cumulative sums of vectors, which start again wherever the sorted `rows` change."""
    length, width = values.shape
    size = min(max(width, SMALLEST_BLOCK), LARGEST_BLOCK)  # So that the masks take no more memory than the values.
    blocks = jnp.pad(rows, (0, -length % size), mode="edge").reshape(-1, size)
    values = jnp.pad(values, ((0, -length % size), (0, 0))).reshape(-1, size, width)
    masks = jnp.tril(blocks[:, :, None] == blocks[:, None, :]).astype(jnp.float32)
    sums = jnp.matmul(masks, values, precision=lax.Precision.HIGHEST)
    if len(blocks) > 1:  # A block's first run may have begun in earlier blocks.
        ends = blocks[:-1, -1]
        earlier = jnp.pad(_running_sums(sums[:-1, -1], ends), ((1, 0), (0, 0)))
        sums += jnp.where((blocks == jnp.pad(ends, (1, 0))[:, None])[..., None], earlier[:, None], 0)
    return sums.reshape(-1, width)[:length]
