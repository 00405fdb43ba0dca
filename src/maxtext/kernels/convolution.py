"""The short causal convolution before linear attention, with its SiLU."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_vjp
def silu_convolution(x: Array, taps: Array, positions: Array | None) -> Array:
    """Of each channel of x [row, token, channel] alone, computed in float32 and returned in the type of x.

    `taps` is [channel, 1, tap]. The last tap is the current token's, and none reaches before position 0.
    """
    return jax.nn.silu(_convolved(x, taps, positions)).astype(x.dtype)


def _backward(operands: Any, d_output: Array) -> tuple[Array, Array, None]:
    """By hand, so that it keeps only its operands, and all taps' gradients are summed in one pass over the tokens."""
    x, taps, positions = operands
    (d_sum,) = jax.vjp(jax.nn.silu, _convolved(x, taps, positions))[1](d_output.astype(jnp.float32))
    d_sum = jax.lax.optimization_barrier(d_sum.astype(x.dtype))  # Or XLA would compute it again for each tap.
    d_terms = [
        _delayed(d_sum, -distance).astype(jnp.float32) * _delayed(reaches, -distance)
        for distance, reaches in _reach(x, taps, positions)
    ]
    d_x = reduce(jnp.add, (term * taps[:, 0, tap] for tap, term in enumerate(d_terms)))
    d_taps = jnp.stack([(term * x).sum((0, 1)) for term in d_terms], -1)[:, None]
    return d_x.astype(x.dtype), d_taps.astype(taps.dtype), None


silu_convolution.defvjp(lambda *operands: (silu_convolution(*operands), operands), _backward)


def _convolved(x: Array, taps: Array, positions: Array | None) -> Array:
    terms = (
        _delayed(x, distance).astype(jnp.float32) * reaches * taps[:, 0, tap]
        for tap, (distance, reaches) in enumerate(_reach(x, taps, positions))
    )
    return reduce(jnp.add, terms)


def _reach(x: Array, taps: Array, positions: Array | None) -> Iterator[tuple[int, Array]]:
    """For each tap, how far back it reads, and [row, token, 1]: 1 where that is inside the document, or else 0.

    These are factors because a scan over layers would store the masks of `jnp.where` at the full size of x.
    """
    positions = jnp.arange(x.shape[1])[None] if positions is None else positions
    for distance in reversed(range(taps.shape[-1])):
        yield distance, (positions[:, :, None] >= distance).astype(jnp.float32)


def _delayed(x: Array, distance: int) -> Array:
    """Each token gets the one that is so far before it, or 0 if the row has none."""
    before, after = max(distance, 0), max(-distance, 0)
    return jnp.pad(x, ((0, 0), (before, after), (0, 0)))[:, after : after + x.shape[1]]
