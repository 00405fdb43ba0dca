"""The grouped matmul of x [row, in] and weights [group, in, out], where each run of `sizes` rows uses one matrix.

Rows after the last run are undefined, in x, in the result and in their gradients. The cost follows the rows, not the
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
from maxtext.specs.kernels import Quantization, Tuning

MEGABLOX_ROWS = 512
TOKAMAX_ROWS = 128


class Kernel(NamedTuple):
    """The two matmuls from which a grouped matmul and its gradients are made. `dtype` is the result's."""

    matmul: Callable[..., Array]  # (x, weights, sizes, dtype, transposed), for weights [group, out, in] if transposed.
    weight_gradient: Callable[..., Array]  # (x, y, sizes, dtype): each run's x.T @ y, as [group, in, out].
    # (x, other's width, sizes): x as `weight_gradient` needs it. Both matmuls take that, so it is made in place.
    prepared: Callable[[Array, int, Array], Array] = lambda x, *_: x


@partial(jax.jit, static_argnames="tuning")  # So that all matmuls of a shape share one trace, and one lowered kernel.
def grouped_matmul(x: Array, weights: Array, sizes: Array, tuning: Tuning) -> Array:
    """Returns the result [row, out] in the dtype of x, by the tuning's kernel and quantization."""
    kernel = {
        "megablox": _megablox(interpret=tuning.platform != "tpu"),
        "tokamax": Kernel(_tokamax_matmul, _tokamax_weight_gradient, _tokamax_prepared),
        "small tiles": _tiles(small=True),
    }.get(tuning.experts or "", _tiles(small=False))
    return _matmul(kernel, tuning.quantization.of_experts, x, weights, sizes)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _matmul(kernel: Kernel, quantization: Quantization, x: Array, weights: Array, sizes: Array) -> Array:
    return _scaled_matmul(kernel, quantization, "activations", x, weights, sizes, transposed=False)


def _forward(kernel: Kernel, quantization: Quantization, x: Array, weights: Array, sizes: Array) -> tuple[Array, Any]:
    operands = kernel.prepared(x, weights.shape[2], sizes), weights, sizes
    return _matmul(kernel, quantization, *operands), operands


def _backward(
    kernel: Kernel, quantization: Quantization, operands: tuple[Array, ...], gradient: Array
) -> tuple[Any, ...]:
    x, weights, sizes = operands
    gradient = kernel.prepared(gradient, x.shape[1], sizes)
    d_x = _scaled_matmul(kernel, quantization, "gradients", gradient, weights, sizes, transposed=True)
    if not quantization.name:
        return d_x, _sequential_under_vmap(kernel.weight_gradient, dtype=weights.dtype)(x, gradient, sizes), None
    left, right = (
        _quantize(quantization, role, _zero_unused_rows(y, sizes), 0)
        for role, y in (("activations", x), ("gradients", gradient))
    )
    totals = _sequential_under_vmap(kernel.weight_gradient, dtype=weights.dtype)(left.qvalue, right.qvalue, sizes)
    return d_x, (totals * (left.scale.T.astype(jnp.float32) * right.scale)).astype(weights.dtype), None


_matmul.defvjp(_forward, _backward)


def _scaled_matmul(
    kernel: Kernel, quantization: Quantization, role: str, x: Array, weights: Array, sizes: Array, transposed: bool
) -> Array:
    """Runs the kernel's matmul. With quantization, it quantizes both operands first and rescales the result."""
    multiply = _sequential_under_vmap(kernel.matmul, dtype=x.dtype, transposed=transposed)
    if not quantization.name:
        return multiply(x, weights, sizes)
    left, right = (
        _quantize(quantization, role, x, 1),
        _quantize(quantization, "weights", weights, 2 if transposed else 1),
    )
    groups = (jnp.arange(len(x))[:, None] >= sizes.cumsum()).sum(1)
    scales = right.scale.reshape(len(right.scale), -1).at[groups].get(mode="clip")
    return (multiply(left.qvalue, right.qvalue, sizes) * (left.scale.astype(jnp.float32) * scales)).astype(x.dtype)


def _quantize(quantization: Quantization, role: str, x: Array, contracted: int) -> Any:
    from maxtext.kernels.quantized import quantize  # Qwix is slow to import.

    return quantize(quantization, role, x, (contracted,))


def _zero_unused_rows(x: Array, sizes: Array) -> Array:
    return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), x, 0)


def _sequential_under_vmap(function: Callable[..., Array], **options: Any) -> Callable[..., Array]:
    """Makes vmap loop over DiLoCo's replicas or a pipeline's stages. A batched loop would copy its result each tile."""
    return sequential_vmap(lambda *operands: function(*operands, **options))


def _tiles(small: bool) -> Kernel:
    """Returns the kernels in plain JAX, with small tiles for CPUs or large ones for accelerators."""
    return Kernel(partial(tiles.matmul, small=small), partial(tiles.weight_gradient, small=small))


def _cast_and_pad(x: Array, dtype: DTypeLike, multiple: int = 1) -> Array:
    """Casts x, and pads it to whole tiles of rows. The libraries take no 8-bit operands, but `dtype` is exact."""
    return jnp.pad(x.astype(dtype), [(0, -len(x) % multiple)] + [(0, 0)] * (x.ndim - 1))


def _tokamax_matmul(x: Array, weights: Array, sizes: Array, dtype: DTypeLike, transposed: bool) -> Array:
    from maxtext.kernels import tokamax_experts  # It is slow to import, and only the cuda extra has it.

    weights = _cast_and_pad(weights.mT if transposed else weights, dtype)
    return tokamax_experts.grouped_matmul(_cast_and_pad(x, dtype, TOKAMAX_ROWS), weights, sizes)[: len(x)]


def _tokamax_weight_gradient(x: Array, y: Array, sizes: Array, dtype: DTypeLike) -> Array:
    from maxtext.kernels import tokamax_experts

    if not tokamax_experts.has_weight_gradient():
        return tiles.weight_gradient(x, y, sizes, dtype, small=False)
    # The kernel transposes its left operand, so that is the narrower one. Masking it costs nothing more.
    swapped = y.shape[1] < x.shape[1]
    narrow, wide = (y, x) if swapped else (x, y)
    # Left free, XLA would spread the transposed layout to all that it is made from, the kept activations too.
    narrow = with_layout_constraint(_zero_unused_rows(narrow, sizes), Layout((0, 1)))
    left, right = (_cast_and_pad(array, dtype, TOKAMAX_ROWS) for array in (narrow, wide))
    totals = tokamax_experts.weight_gradient(left, right, sizes)
    return totals.mT if swapped else totals


def _tokamax_prepared(x: Array, other_width: int, sizes: Array) -> Array:
    """Zeroes the unused rows that share a tile with the last run, if x is the wider operand."""
    return x if x.shape[1] < other_width else _sequential_under_vmap(_with_cleared_tile)(x, sizes)


def _with_cleared_tile(x: Array, sizes: Array) -> Array:
    rows, end = min(TOKAMAX_ROWS, len(x)), sizes.sum()
    start = jnp.minimum(end, len(x) - rows)
    tile = jnp.where(start + jnp.arange(rows)[:, None] < end, lax.dynamic_slice_in_dim(x, start, rows), 0)
    return lax.dynamic_update_slice_in_dim(x, tile, start, 0)


def _megablox(interpret: bool) -> Kernel:
    """Returns JAX's Pallas kernels for TPUs."""

    def whole_tiles(x: Array, dtype: DTypeLike) -> Array:
        return _cast_and_pad(x, dtype, MEGABLOX_ROWS if len(x) > MEGABLOX_ROWS else 16)

    def matmul(x: Array, weights: Array, sizes: Array, dtype: DTypeLike, transposed: bool) -> Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm  # Pallas is slow to import.

        operands = whole_tiles(x, dtype), weights.astype(dtype), sizes
        return gmm(*operands, dtype, _tiling_for(dtype), transpose_rhs=transposed, interpret=interpret)[: len(x)]

    def weight_gradient(x: Array, y: Array, sizes: Array, dtype: DTypeLike) -> Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

        return tgmm(
            whole_tiles(x, dtype).T, whole_tiles(y, dtype), sizes, dtype, _tiling_for(dtype), interpret=interpret
        )

    return Kernel(matmul, weight_gradient)


def _tiling(widest: int, rows: int, *dims: int) -> tuple[int, ...]:
    """Returns megablox's tile sizes for the rows and each of `dims`, at most `widest`."""

    def tile(dim: int) -> int:
        if dim <= widest:
            return dim
        return max((size for size in range(256, widest + 1, 128) if dim % size == 0), default=512)

    return min(rows, MEGABLOX_ROWS), *map(tile, dims)


def _tiling_for(dtype: DTypeLike) -> Any:
    return _bfloat16_tiling if dtype == jnp.bfloat16 else _float32_tiling


_bfloat16_tiling, _float32_tiling = partial(_tiling, 1024), partial(_tiling, 512)  # What 16 MiB on the chip holds.
