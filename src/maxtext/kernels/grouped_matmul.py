"""x [row, in] times weights [group, in, out], where consecutive runs of `sizes` rows use one group's matrix each.

Rows after the last run hold anything, in x, in the result and in their gradients. The work follows the rows, not the
number of groups. `lax.ragged_dot` is not used: on CPUs, GPUs, v6e and tpu7x it multiplies every row by every group.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

from maxtext.kernels import tiles
from maxtext.specs.tuning import Quantization, Tuning

MEGABLOX_ROWS = 512
TOKAMAX_ROWS = 128


class Kernel(NamedTuple):
    """The two products from which a grouped matmul and its gradients are made. `dtype` is the result's."""

    product: Callable[..., Array]  # (x, weights, sizes, dtype, transposed), for weights [group, out, in] if transposed.
    outer_products: Callable[..., Array]  # (x, y, sizes, dtype): each run's x.T @ y, as [group, in, out].
    # (x, other's width, sizes): x as `outer_products` needs it. Both products take that, so it is made in place.
    prepared: Callable[[Array, int, Array], Array] = lambda x, *_: x


@partial(jax.jit, static_argnames="tuning")  # So that all products of a shape share one trace, and one lowered kernel.
def grouped_matmul(x: Array, weights: Array, sizes: Array, tuning: Tuning) -> Array:
    kernel = {
        "megablox": _megablox(interpret=tuning.platform != "tpu"),
        "tokamax": Kernel(_tokamax_product, _tokamax_outer_products, _tokamax_prepared),
        "looped tiles": _tiles(batched=False),
    }.get(tuning.experts or "", _tiles(batched=True))
    return _matmul(kernel, tuning.quantization.of_experts, x, weights, sizes)


def megablox(x: Array, weights: Array, sizes: Array, interpret: bool) -> Array:
    """JAX's Pallas kernel for TPUs."""
    return _matmul(_megablox(interpret), Quantization(), x, weights, sizes)


def batched_tiles(x: Array, weights: Array, sizes: Array) -> Array:
    """For accelerators: one product of every group's first tile, then a loop over the rows that those left over."""
    return _matmul(_tiles(batched=True), Quantization(), x, weights, sizes)


def looped_tiles(x: Array, weights: Array, sizes: Array) -> Array:
    """For CPUs: a loop over small tiles."""
    return _matmul(_tiles(batched=False), Quantization(), x, weights, sizes)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _matmul(kernel: Kernel, how: Quantization, x: Array, weights: Array, sizes: Array) -> Array:
    return _product(kernel, how, "activations", x, weights, sizes, transposed=False)


def _forward(kernel: Kernel, how: Quantization, x: Array, weights: Array, sizes: Array) -> tuple[Array, Any]:
    operands = kernel.prepared(x, weights.shape[2], sizes), weights, sizes
    return _matmul(kernel, how, *operands), operands


def _backward(kernel: Kernel, how: Quantization, operands: tuple[Array, ...], gradient: Array) -> tuple[Any, ...]:
    x, weights, sizes = operands
    gradient = kernel.prepared(gradient, x.shape[1], sizes)
    d_x = _product(kernel, how, "gradients", gradient, weights, sizes, transposed=True)
    if not how.name:
        return d_x, _in_turn(kernel.outer_products, dtype=weights.dtype)(x, gradient, sizes), None
    left, right = (
        _rounded(how, role, _in_use(y, sizes), 0) for role, y in (("activations", x), ("gradients", gradient))
    )
    totals = _in_turn(kernel.outer_products, dtype=weights.dtype)(left.qvalue, right.qvalue, sizes)
    return d_x, (totals * (left.scale.T.astype(jnp.float32) * right.scale)).astype(weights.dtype), None


_matmul.defvjp(_forward, _backward)


def _product(
    kernel: Kernel, how: Quantization, role: str, x: Array, weights: Array, sizes: Array, transposed: bool
) -> Array:
    multiply = _in_turn(kernel.product, dtype=x.dtype, transposed=transposed)
    if not how.name:
        return multiply(x, weights, sizes)
    left, right = _rounded(how, role, x, 1), _rounded(how, "weights", weights, 2 if transposed else 1)
    groups = (jnp.arange(len(x))[:, None] >= sizes.cumsum()).sum(1)
    scales = right.scale.reshape(len(right.scale), -1).at[groups].get(mode="clip")
    return (multiply(left.qvalue, right.qvalue, sizes) * (left.scale.astype(jnp.float32) * scales)).astype(x.dtype)


def _rounded(how: Quantization, role: str, x: Array, summed: int) -> Any:
    from maxtext.kernels.quantized import rounded  # Qwix is slow to import.

    return rounded(how, role, x, (summed,))


def _in_use(x: Array, sizes: Array) -> Array:
    return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), x, 0)


def _in_turn(function: Callable[..., Array], **options: Any) -> Callable[..., Array]:
    """For DiLoCo's replicas and a pipeline's stages. Mapped as it is, a loop would copy its result for every tile."""
    return sequential_vmap(lambda *operands: function(*operands, **options))


def _tiles(batched: bool) -> Kernel:
    return Kernel(partial(tiles.product, batched=batched), partial(tiles.outer_products, batched=batched))


def _for_kernel(x: Array, dtype: DTypeLike, multiple: int = 1) -> Array:
    """With whole tiles of rows. The libraries take no 8-bit operands, but `dtype` holds their values exactly."""
    return jnp.pad(x.astype(dtype), [(0, -len(x) % multiple)] + [(0, 0)] * (x.ndim - 1))


def _tokamax_product(x: Array, weights: Array, sizes: Array, dtype: DTypeLike, transposed: bool) -> Array:
    from maxtext.kernels import tokamax_experts  # It is slow to import, and only the cuda extra has it.

    weights = _for_kernel(weights.mT if transposed else weights, dtype)
    return tokamax_experts.grouped_product(_for_kernel(x, dtype, TOKAMAX_ROWS), weights, sizes)[: len(x)]


def _tokamax_outer_products(x: Array, y: Array, sizes: Array, dtype: DTypeLike) -> Array:
    from maxtext.kernels import tokamax_experts

    if not tokamax_experts.has_outer_products():
        return tiles.outer_products(x, y, sizes, dtype, batched=True)
    # The kernel transposes its left operand, so that is the narrower one. Masking it costs nothing more.
    swapped = y.shape[1] < x.shape[1]
    narrow, wide = (y, x) if swapped else (x, y)
    # Left free, XLA would spread the transposed layout to all that it is made from, the kept activations too.
    narrow = with_layout_constraint(_in_use(narrow, sizes), Layout((0, 1)))
    left, right = (_for_kernel(array, dtype, TOKAMAX_ROWS) for array in (narrow, wide))
    totals = tokamax_experts.outer_products(left, right, sizes)
    return totals.mT if swapped else totals


def _tokamax_prepared(x: Array, other_width: int, sizes: Array) -> Array:
    """The wider operand, with zeros in the unused rows that share a tile with the last run."""
    return x if x.shape[1] < other_width else _in_turn(_with_cleared_tile)(x, sizes)


def _with_cleared_tile(x: Array, sizes: Array) -> Array:
    rows, end = min(TOKAMAX_ROWS, len(x)), sizes.sum()
    start = jnp.minimum(end, len(x) - rows)
    tile = jnp.where(start + jnp.arange(rows)[:, None] < end, lax.dynamic_slice_in_dim(x, start, rows), 0)
    return lax.dynamic_update_slice_in_dim(x, tile, start, 0)


def _megablox(interpret: bool) -> Kernel:
    def whole_tiles(x: Array, dtype: DTypeLike) -> Array:
        return _for_kernel(x, dtype, MEGABLOX_ROWS if len(x) > MEGABLOX_ROWS else 16)

    def product(x: Array, weights: Array, sizes: Array, dtype: DTypeLike, transposed: bool) -> Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm  # Pallas is slow to import.

        operands = whole_tiles(x, dtype), weights.astype(dtype), sizes
        return gmm(*operands, dtype, _tiling_for(dtype), transpose_rhs=transposed, interpret=interpret)[: len(x)]

    def outer_products(x: Array, y: Array, sizes: Array, dtype: DTypeLike) -> Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

        return tgmm(
            whole_tiles(x, dtype).T, whole_tiles(y, dtype), sizes, dtype, _tiling_for(dtype), interpret=interpret
        )

    return Kernel(product, outer_products)


def _tiling(widest: int, rows: int, *sides: int) -> tuple[int, ...]:
    def tile(side: int) -> int:
        return side if side <= widest else max((t for t in range(256, widest + 1, 128) if side % t == 0), default=512)

    return min(rows, MEGABLOX_ROWS), *map(tile, sides)


def _tiling_for(dtype: DTypeLike) -> Any:
    return _bfloat16_tiling if dtype == jnp.bfloat16 else _float32_tiling


_bfloat16_tiling, _float32_tiling = partial(_tiling, 1024), partial(_tiling, 512)  # What 16 MiB on the chip holds.
