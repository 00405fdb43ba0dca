"""x [row, in] times weights [group, in, out], where consecutive runs of `sizes` rows use one group's matrix each.

Rows after the last run hold anything, in the result and in the gradient of x. The work follows the rows, not the
number of groups. `lax.ragged_dot` is not used: on CPUs, GPUs, v6e and tpu7x it multiplies every row by every group.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from maxtext.kernels.matmul import nn, nt, tn
from maxtext.specs.tuning import Tuning

MEGABLOX_ROWS = 512


def grouped_matmul(x: Array, weights: Array, sizes: Array, tuning: Tuning) -> Array:
    if tuning.experts == "megablox":
        return megablox(x, weights, sizes, interpret=tuning.platform != "tpu")
    return (looped_tiles if tuning.experts == "looped tiles" else batched_tiles)(x, weights, sizes)


def megablox(x: Array, weights: Array, sizes: Array, interpret: bool) -> Array:
    """JAX's Pallas kernel for TPUs."""
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    rows = len(x)
    x = jnp.pad(x, ((0, -rows % (MEGABLOX_ROWS if rows > MEGABLOX_ROWS else 16)), (0, 0)))
    tiling = _bfloat16_tiling if x.dtype == jnp.bfloat16 else _float32_tiling
    return gmm(x, weights, sizes, x.dtype, tiling, None, None, False, interpret)[:rows]


def _tiling(widest: int, rows: int, *sides: int) -> tuple[int, ...]:
    def tile(side: int) -> int:
        return side if side <= widest else max((t for t in range(256, widest + 1, 128) if side % t == 0), default=512)

    return min(rows, MEGABLOX_ROWS), *map(tile, sides)


_bfloat16_tiling, _float32_tiling = partial(_tiling, 1024), partial(_tiling, 512)  # What 16 MiB on the chip holds.


def _tiles(rows: int, sizes: Array, per_group: int, largest: int, small: int = 16) -> tuple[int, Array, Array, Array]:
    """Cuts each run into tiles, about `per_group` of them. Gives the tile size, and each tile's group and first row.

    There are as many tiles as the worst case needs. The last result is the running total of those that groups use.
    """
    run = 1 << (rows // len(sizes)).bit_length() >> 1  # The mean, as a power of two.
    size = min(max(run // per_group, min(run, small), 16), largest)
    counts = -(-sizes // size)
    used, tiles = counts.cumsum(), jnp.arange(rows // size + len(sizes))
    groups = jnp.minimum((tiles[:, None] >= used).sum(1), len(sizes) - 1)
    return size, groups, (sizes.cumsum() - sizes)[groups] + size * (tiles - (used - counts)[groups]), used


# Below 64 rows, fetching a tile's matrix takes longer than its padding would.
_cpu_tiles = partial(_tiles, per_group=4, largest=256, small=64)


def batched_tiles(x: Array, weights: Array, sizes: Array) -> Array:
    """One batched product of all tiles, each with a copy of its group's matrix: a single large call for a GPU."""
    size, groups, starts, used = _tiles(len(x), sizes, per_group=2, largest=2**14)
    rows, ends = starts[:, None] + jnp.arange(size), sizes.cumsum()
    tiles = jnp.where((rows < ends[groups, None])[..., None], x.at[rows].get(mode="clip"), 0)
    products = (tiles @ weights[groups]).reshape(-1, weights.shape[-1])
    row = jnp.arange(len(x))
    group = jnp.minimum((row[:, None] >= ends).sum(1), len(sizes) - 1)
    place = size * (used - -(-sizes // size))[group] + row - (ends - sizes)[group]
    return products.at[jnp.where(row < ends[-1], place, len(products))].get(mode="fill", fill_value=0)


@jax.custom_vjp
@sequential_vmap  # Mapped as it is, the loop would copy its whole result for every tile.
def looped_tiles(x: Array, weights: Array, sizes: Array) -> Array:
    """A loop over the tiles that are in use. One that runs past its group is overwritten by the next."""
    size, groups, starts, used = _cpu_tiles(len(x), sizes)
    padded = jnp.pad(x, ((0, size), (0, 0)))

    def one_tile(tile: Array, output: Array) -> Array:
        product = nn(lax.dynamic_slice_in_dim(padded, starts[tile], size), weights[groups[tile]])
        return lax.dynamic_update_slice_in_dim(output, product.astype(x.dtype), starts[tile], 0)

    return lax.fori_loop(0, used[-1], one_tile, jnp.zeros((len(padded), weights.shape[-1]), x.dtype))[: len(x)]


@sequential_vmap
def _looped_backward(operands: tuple[Array, Array, Array], gradient: Array) -> tuple[Any, ...]:
    x, weights, sizes = operands
    size, groups, starts, used = _cpu_tiles(len(x), sizes)
    padded, gradient = (jnp.pad(array, ((0, size), (0, 0))) for array in (x, gradient))
    ends = sizes.cumsum()

    def one_tile(tile: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        (d_x, d_weights), group, start = totals, groups[tile], starts[tile]
        inside = (start + jnp.arange(size) < ends[group])[:, None]
        rows, d_rows = (jnp.where(inside, lax.dynamic_slice_in_dim(a, start, size), 0) for a in (padded, gradient))
        d_x = lax.dynamic_update_slice_in_dim(d_x, nt(d_rows, weights[group]).astype(x.dtype), start, 0)
        return d_x, lax.dynamic_update_index_in_dim(d_weights, d_weights[group] + tn(rows, d_rows), group, 0)

    d_x, d_weights = lax.fori_loop(0, used[-1], one_tile, (jnp.zeros_like(padded), jnp.zeros(weights.shape)))
    return d_x[: len(x)], d_weights.astype(weights.dtype), None


looped_tiles.defvjp(lambda *operands: (looped_tiles(*operands), operands), _looped_backward)
