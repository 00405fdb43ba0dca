"""A projection whose three products, forward and backward, take 8-bit operands. Qwix rounds and multiplies them."""

from functools import partial

import jax
import jax.numpy as jnp
import qwix
from jax import Array

from maxtext.specs.tuning import Quantization

# For weights and activations, and for gradients.
TYPES = {
    "int8": (jnp.int8, jnp.int8),
    "fp8": (jnp.float8_e4m3fn, jnp.float8_e4m3fn),
    "fp8_full": (jnp.float8_e4m3fn, jnp.float8_e5m2),
}


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def quantized_product(how: Quantization, x: Array, weight: Array) -> Array:
    """x [row, token, in] @ weight"""
    dtype = TYPES[how.name][0]
    return _dot(_rounded(x, dtype, how.activations, (2,)), _rounded(weight, dtype, how.weights, (0,)))


def _backward(how: Quantization, operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    (x, weight), (dtype, gradient_dtype) = operands, TYPES[how.name]
    by_token, by_unit = (_rounded(gradient, gradient_dtype, how.gradients, summed) for summed in ((2,), (0, 1)))
    d_x = _dot(by_token, _rounded(weight, dtype, how.weights, (1,)))
    return d_x, _dot(_rounded(x, dtype, how.activations, (0, 1)), by_unit)


quantized_product.defvjp(lambda how, *operands: (quantized_product(how, *operands), operands), _backward)
Operand = tuple[qwix.QArray, tuple[int, ...]]


def _rounded(x: Array, dtype: jax.typing.DTypeLike, calibration: str, summed: tuple[int, ...]) -> Operand:
    """With a scale for each entry of the axes that the product does not sum over."""
    kept = [axis for axis in range(x.ndim) if axis not in summed]
    return qwix.quantize(x, dtype, channelwise_axes=kept, calibration_method=calibration), summed


def _dot(left: Operand, right: Operand) -> Array:
    return qwix.dot_general(left[0], right[0], ((left[1], right[1]), ((), ())))
