"""The grouped matmul and its weight gradient in plain JAX, by tiles of rows.

One batched matmul takes the first tile of every group, and a loop takes the rows left over. Tiles are `small` on a
CPU, which pays for each row of padding, and large on an accelerator, which pays for each turn of the loop. Operands
may have 8 bits. `grouped_matmul.py` explains the other arguments.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from maxtext.kernels.matmul import tn

SMALL_SHARE, LARGE_SHARE = 0.875, 1.25  # A group's first tile holds this many times an even share of the rows.
FEWEST_BATCHED_ROWS = 64  # On a CPU, smaller groups have no first tile, so an unused matrix is never read.


def matmul(x: Array, weights: Array, sizes: Array, dtype: DTypeLike, transposed: bool, small: bool) -> Array:
    """Returns the grouped matmul [row, out]."""
    starts, ends = sizes.cumsum() - sizes, sizes.cumsum()
    first, size = _tile_sizes(len(x), len(sizes), small)
    output = jnp.zeros((len(x), weights.shape[1 if transposed else 2]), dtype)
    if first:
        first_tiles = _dot(_first_rows(x, starts, sizes, first), weights, (-1, -1 if transposed else -2))
        rows = jnp.arange(len(x))
        groups = jnp.minimum((rows[:, None] >= ends).sum(1), len(sizes) - 1)
        output = first_tiles.astype(dtype)[groups, jnp.minimum(rows - starts[groups], first - 1)]

    def one_tile(output: Array, group: Array, start: Array, inside: Array) -> Array:
        result = _dot(lax.dynamic_slice_in_dim(x, start, size), weights[group], (-1, -1 if transposed else -2))
        result = jnp.where(inside, result.astype(dtype), lax.dynamic_slice_in_dim(output, start, size))
        return lax.dynamic_update_slice_in_dim(output, result, start, 0)

    return _over_tiles(one_tile, output, len(x), starts + first, ends, size)


def weight_gradient(x: Array, y: Array, sizes: Array, dtype: DTypeLike, small: bool) -> Array:
    """Returns each group's x.T @ y as [group, in, out], for x [row, in] and y [row, out]."""
    starts, ends = sizes.cumsum() - sizes, sizes.cumsum()
    first, size = _tile_sizes(len(x), len(sizes), small)

    def over_rows(left: Array, right: Array) -> Array:
        return _dot(left, right, (-2, -2)) if x.itemsize == 1 else tn(left, right)

    totals = jnp.zeros((len(sizes), x.shape[1], y.shape[1]))
    if first:
        totals = over_rows(_first_rows(x, starts, sizes, first), _first_rows(y, starts, sizes, first))

    def one_tile(totals: Array, group: Array, start: Array, inside: Array) -> Array:
        left, right = (jnp.where(inside, lax.dynamic_slice_in_dim(array, start, size), 0) for array in (x, y))
        return lax.dynamic_update_index_in_dim(totals, totals[group] + over_rows(left, right), group, 0)

    return _over_tiles(one_tile, totals, len(x), starts + first, ends, size).astype(dtype)


def _tile_sizes(rows: int, groups: int, small: bool) -> tuple[int, int]:
    """Returns the rows of each group's first tile, which are 0 if it has none, and those of a tile in the loop."""
    mean = (1 << (rows // groups).bit_length()) >> 1  # The mean group size, rounded down to a power of two.
    first = min(16 * math.ceil((SMALL_SHARE if small else LARGE_SHARE) * rows / groups / 16), rows)
    if not small:
        return first, min(max(mean // 2, 128), rows)
    if mean < FEWEST_BATCHED_ROWS:
        return 0, min(max(mean, 16), rows)
    return first, min(max(mean // 8, 48), 256)  # Below 48 rows, fetching a tile's matrix costs more than padding.


def _first_rows(x: Array, starts: Array, sizes: Array, count: int) -> Array:
    """Returns the first `count` rows of each group as [group, count, width], with zeros after a group's end."""
    rows = jnp.where(jnp.arange(count) < sizes[:, None], starts[:, None] + jnp.arange(count), len(x))
    return x.at[rows].get(mode="fill", fill_value=0)


def _over_tiles(step: Callable[..., Array], state: Array, rows: int, starts: Array, ends: Array, size: int) -> Array:
    """Runs `state = step(state, group, first row, mask of the tile's rows)` over tiles that cover every group."""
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
