"""The grouped matmul and its weight gradient in plain JAX, by tiles of rows. No tile copies its group's matrix.

Operands may have 8 bits. `grouped_matmul.py` explains the arguments.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from maxtext.kernels.matmul import tn

HEADROOM = 1.25  # Each group's tile in the batched matmul holds this many times an even share of the rows.


def matmul(x: Array, weights: Array, sizes: Array, dtype: DTypeLike, transposed: bool, batched: bool) -> Array:
    """Returns the grouped matmul [row, out], by a loop over the tiles that are in use.

    With `batched`, one batched matmul first takes a large tile of every group, and the loop takes the rows left over.
    """
    starts, ends = sizes.cumsum() - sizes, sizes.cumsum()
    first = _first_tile_size(len(x), len(sizes)) if batched else 0
    output = jnp.zeros((len(x), weights.shape[1 if transposed else 2]), dtype)
    if batched:
        first_tiles = _dot(_first_rows(x, starts, sizes, first), weights, (-1, -1 if transposed else -2))
        rows = jnp.arange(len(x))
        groups = jnp.minimum((rows[:, None] >= ends).sum(1), len(sizes) - 1)
        output = first_tiles.astype(dtype)[groups, jnp.minimum(rows - starts[groups], first - 1)]

    def one_tile(output: Array, group: Array, start: Array, inside: Array) -> Array:
        result = _dot(lax.dynamic_slice_in_dim(x, start, len(inside)), weights[group], (-1, -1 if transposed else -2))
        result = jnp.where(inside, result.astype(dtype), lax.dynamic_slice_in_dim(output, start, len(inside)))
        return lax.dynamic_update_slice_in_dim(output, result, start, 0)

    return _over_tiles(one_tile, output, len(x), starts + first, ends, batched)


def weight_gradient(x: Array, y: Array, sizes: Array, dtype: DTypeLike, batched: bool) -> Array:
    """Returns each group's x.T @ y as [group, in, out], for x [row, in] and y [row, out]."""
    starts, ends = sizes.cumsum() - sizes, sizes.cumsum()
    first = _first_tile_size(len(x), len(sizes)) if batched else 0
    totals = jnp.zeros((len(sizes), x.shape[1], y.shape[1]))
    if batched:
        totals = _dot(_first_rows(x, starts, sizes, first), _first_rows(y, starts, sizes, first), (-2, -2))

    def one_tile(totals: Array, group: Array, start: Array, inside: Array) -> Array:
        left, right = (jnp.where(inside, lax.dynamic_slice_in_dim(array, start, len(inside)), 0) for array in (x, y))
        result = _dot(left, right, (-2, -2)) if x.itemsize == 1 else tn(left, right)
        return lax.dynamic_update_index_in_dim(totals, totals[group] + result, group, 0)

    return _over_tiles(one_tile, totals, len(x), starts + first, ends, batched).astype(dtype)


def _first_tile_size(rows: int, groups: int) -> int:
    return min(16 * math.ceil(HEADROOM * rows / groups / 16), rows)


def _first_rows(x: Array, starts: Array, sizes: Array, count: int) -> Array:
    """Returns the first `count` rows of each group as [group, count, width], with zeros after a group's end."""
    rows = jnp.where(jnp.arange(count) < sizes[:, None], starts[:, None] + jnp.arange(count), len(x))
    return x.at[rows].get(mode="fill", fill_value=0)


def _over_tiles(step: Callable[..., Array], state: Array, rows: int, starts: Array, ends: Array, large: bool) -> Array:
    """Runs `state = step(state, group, first row, mask of the tile's rows)` over tiles that cover every group."""
    run = (1 << (rows // len(starts)).bit_length()) >> 1  # The mean group size, rounded down to a power of two.
    # On a CPU, below 64 rows, fetching a tile's matrix takes longer than its padding would. A GPU pays for each turn.
    size = max(run // 2, 128) if large else min(max(run // 4, min(run, 64), 16), 256)
    size = min(size, rows)
    counts = -(-jnp.maximum(ends - starts, 0) // size)
    used, tiles = counts.cumsum(), jnp.arange(rows // size + len(starts))
    groups = jnp.minimum((tiles[:, None] >= used).sum(1), len(starts) - 1)
    firsts = starts[groups] + size * (tiles - (used - counts)[groups])

    def one_tile(tile: Array, state: Array) -> Array:
        start = jnp.minimum(firsts[tile], rows - size)
        numbers = start + jnp.arange(size)[:, None]
        return step(state, groups[tile], start, (numbers >= firsts[tile]) & (numbers < ends[groups[tile]]))

    return lax.fori_loop(0, used[-1], one_tile, state)


def _dot(a: Array, b: Array, contracted: tuple[int, int]) -> Array:
    """Contracts one dimension of each operand into float32. Any dimension before the last two is a batch."""
    batch = tuple(range(a.ndim - 2))
    numbers = ((a.ndim + contracted[0],), (b.ndim + contracted[1],)), (batch, batch)
    total = jnp.int32 if a.dtype == jnp.int8 else jnp.float32
    return lax.dot_general(a, b, numbers, preferred_element_type=total).astype(jnp.float32)
