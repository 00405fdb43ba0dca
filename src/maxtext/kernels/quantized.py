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
    return _dot(_operand(how, "activations", x, (2,)), _operand(how, "weights", weight, (0,)))


def _backward(how: Quantization, operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = operands
    by_token, by_unit = (_operand(how, "gradients", gradient, summed) for summed in ((2,), (0, 1)))
    d_x = _dot(by_token, _operand(how, "weights", weight, (1,)))
    return d_x, _dot(_operand(how, "activations", x, (0, 1)), by_unit)


quantized_product.defvjp(lambda how, *operands: (quantized_product(how, *operands), operands), _backward)
Operand = tuple[qwix.QArray, tuple[int, ...]]


def rounded(how: Quantization, role: str, x: Array, summed: tuple[int, ...]) -> qwix.QArray:
    """`role` is weights, activations or gradients. Each entry of the axes that are not summed over has a scale."""
    kept = [axis for axis in range(x.ndim) if axis not in summed]
    dtype = TYPES[how.name][role == "gradients"]
    return qwix.quantize(x, dtype, channelwise_axes=kept, calibration_method=getattr(how, role))


def _operand(how: Quantization, role: str, x: Array, summed: tuple[int, ...]) -> Operand:
    return rounded(how, role, x, summed), summed


def _dot(left: Operand, right: Operand) -> Array:
    return qwix.dot_general(left[0], right[0], ((left[1], right[1]), ((), ())))
