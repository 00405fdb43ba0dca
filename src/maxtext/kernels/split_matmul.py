"""A bfloat16 input times a float32 matrix, at float32 precision, by bfloat16 matmuls.

A float32 number is the sum of three bfloat16 ones, and their products with the input are exact in float32. So the input
is never widened in memory, and a GPU uses its tensor cores, which it does not for a true float32 matmul.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_vjp
def split_matmul(x: Array, matrix: Array) -> Array:
    """Returns x [..., in] times matrix [in, out], in float32."""
    return jnp.einsum("...i,ipo->...po", x, _bfloat16_terms(matrix, 3), preferred_element_type=jnp.float32).sum(-2)


def _backward(operands: tuple[Array, Array], gradient: Array) -> tuple[Any, ...]:
    """Returns the input's gradient at the precision of its dtype, and the matrix's with 16 bits of precision."""
    (x, matrix), parts = operands, _bfloat16_terms(gradient, 2)
    d_x = jnp.einsum("...po,ipo->...i", parts, _bfloat16_terms(matrix, 1).repeat(2, 1))
    return d_x, jnp.einsum("...i,...po->ipo", x, parts, preferred_element_type=jnp.float32).sum(1)


split_matmul.defvjp(lambda *operands: (split_matmul(*operands), operands), _backward)


def _bfloat16_terms(x: Array, count: int) -> Array:
    """Splits x [..., width] into bfloat16 terms [..., count, width] that sum to about x, the largest first."""
    parts = []
    for _ in range(count):
        parts.append(lax.reduce_precision(x, 8, 7))  # XLA may skip a cast there and back.
        x = x - parts[-1]
    return jnp.stack(parts, -2).astype(jnp.bfloat16)
