"""Gathers the entries that each query has chosen. On a GPU, their gradients are added up in a fixed order."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from maxtext.kernels.segment_sum import on_gpus
from maxtext.parallel.rules import Rules

SUMMED_TOGETHER = 32  # The number of sorted gradients that one small matmul adds up.


def gatherer(table: Array, rules: Rules) -> Callable[[Array], Array]:
    """Returns a function from `chosen` to those rows of table [sequence, entry, ...], as [sequence, token, count, ...].

    Unused places get a row that the caller must mask. The gradients of all calls are added up in float32.
    """
    (sequences, entries), on_gpu = table.shape[:2], on_gpus(rules)
    flat = table.reshape(sequences * entries, -1)
    # Left to itself, XLA may hold the table by columns, which scatters each row over memory.
    flat = with_layout_constraint(flat, Layout((0, 1))) if on_gpu else flat
    values, sink = lax.stop_gradient(flat), flat.astype(jnp.float32)

    def gather(chosen: Array) -> Array:
        rows = jnp.where(chosen < 0, len(flat), chosen + entries * jnp.arange(sequences)[:, None, None])
        return _rows(len(flat), on_gpu, values, sink, rows).reshape(*chosen.shape, *table.shape[2:])

    return gather


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rows(count: int, in_order: bool, values: Array, sink: Array, rows: Array) -> Array:
    """Returns values[rows]. Their gradient goes to `sink`, a float32 copy that is never read."""
    return values.at[rows].get(mode="clip")


def _rows_backward(count: int, in_order: bool, rows: Array, gradient: Array) -> tuple[None, Array, None]:
    vectors = gradient.reshape(rows.size, -1)
    if in_order:
        return None, _sum_in_order(vectors, rows.ravel(), count, most=rows.shape[1]), None
    return None, jax.ops.segment_sum(vectors.astype(jnp.float32), rows.ravel(), count), None


_rows.defvjp(lambda *arguments: (_rows.fun(*arguments), arguments[-1]), _rows_backward)


def _sum_in_order(vectors: Array, rows: Array, count: int, most: int) -> Array:
    """Computes `jax.ops.segment_sum` in float32 with no scatter, where no row below `count` has over `most` vectors.

    Sorting makes a run of each row's vectors. Matmuls add up the part of a run that lies in each tile of
    SUMMED_TOGETHER vectors, and each row then gathers its few parts.
    """
    size = SUMMED_TOGETHER
    rows = jnp.pad(rows, (0, -len(rows) % size), constant_values=count)
    rows, order = lax.sort_key_val(rows, jnp.arange(len(rows)))
    tiles = vectors.at[order].get(mode="clip").reshape(-1, size, vectors.shape[1])
    same_row = (rows.reshape(-1, size, 1) == rows.reshape(-1, 1, size)).astype(tiles.dtype)
    precision = lax.Precision.HIGHEST if tiles.dtype == jnp.float32 else None
    parts = lax.collapse(jnp.matmul(same_row, tiles, precision=precision, preferred_element_type=jnp.float32), 0, 2)

    starts = jnp.searchsorted(rows, jnp.arange(count + 1), method="scan_unrolled")
    first, end = starts[:-1, None], starts[1:, None]
    places = jnp.maximum(first, (first // size + jnp.arange(-(-(most - 1) // size) + 1)) * size)
    found = parts.at[jnp.where(places < end, places, 0)].get(mode="promise_in_bounds")
    return jnp.where((places < end)[..., None], found, 0).sum(1)
