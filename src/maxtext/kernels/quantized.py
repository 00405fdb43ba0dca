"""A projection whose three matmuls, forward and backward, take 8-bit operands. Qwix quantizes and multiplies them."""

from functools import partial

import jax
import jax.numpy as jnp
import qwix
from jax import Array

from maxtext.specs.kernels import Quantization

# For weights and activations, and for gradients.
TYPES = {
    "int8": (jnp.int8, jnp.int8),
    "fp8": (jnp.float8_e4m3fn, jnp.float8_e4m3fn),
    "fp8_full": (jnp.float8_e4m3fn, jnp.float8_e5m2),
}


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def quantized_matmul(quantization: Quantization, x: Array, weight: Array) -> Array:
    """Returns x [batch, token, in] @ weight [in, out], from 8-bit operands."""
    return _dot(_operand(quantization, "activations", x, (2,)), _operand(quantization, "weights", weight, (0,)))


def _backward(quantization: Quantization, operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = operands
    by_token, by_unit = (_operand(quantization, "gradients", gradient, contracted) for contracted in ((2,), (0, 1)))
    d_x = _dot(by_token, _operand(quantization, "weights", weight, (1,)))
    return d_x, _dot(_operand(quantization, "activations", x, (0, 1)), by_unit)


quantized_matmul.defvjp(
    lambda quantization, *operands: (quantized_matmul(quantization, *operands), operands), _backward
)
Operand = tuple[qwix.QArray, tuple[int, ...]]


def quantize(quantization: Quantization, role: str, x: Array, contracted: tuple[int, ...]) -> qwix.QArray:
    """Quantizes x with a scale for each entry of the axes that are not contracted.

    `role` is "weights", "activations" or "gradients".
    """
    channel_axes = [axis for axis in range(x.ndim) if axis not in contracted]
    forward_dtype, gradient_dtype = TYPES[quantization.name]
    dtype = gradient_dtype if role == "gradients" else forward_dtype
    return qwix.quantize(x, dtype, channelwise_axes=channel_axes, calibration_method=getattr(quantization, role))


def _operand(quantization: Quantization, role: str, x: Array, contracted: tuple[int, ...]) -> Operand:
    return quantize(quantization, role, x, contracted), contracted


def _dot(left: Operand, right: Operand) -> Array:
    return qwix.dot_general(left[0], right[0], ((left[1], right[1]), ((), ())))
