"""The short causal convolution before linear attention, with its SiLU."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.barrier import materialised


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
    d_sum = materialised(d_sum.astype(x.dtype))  # Or XLA would compute it again for each tap.
    later = zip(_shifts(d_sum, taps, back=False), _reaches(x, taps, positions, back=False), strict=True)
    d_terms = [d_later.astype(jnp.float32) * reaches for d_later, reaches in later]
    d_x = reduce(jnp.add, (term * taps[:, 0, tap] for tap, term in enumerate(d_terms)))
    d_taps = jnp.stack([(term * x).sum((0, 1)) for term in d_terms], -1)[:, None]
    return d_x.astype(x.dtype), d_taps.astype(taps.dtype), None


silu_convolution.defvjp(lambda *operands: (silu_convolution(*operands), operands), _backward)


def _convolved(x: Array, taps: Array, positions: Array | None) -> Array:
    earlier = zip(_shifts(x, taps, back=True), _reaches(x, taps, positions, back=True), strict=True)
    terms = (each.astype(jnp.float32) * reaches * taps[:, 0, tap] for tap, (each, reaches) in enumerate(earlier))
    return reduce(jnp.add, terms)


def _shifts(x: Array, taps: Array, back: bool) -> list[Array]:
    """For each tap, x at the token that it reads (`back`), or at the one that reads through it. Outside the row, 0."""
    reach = taps.shape[-1] - 1
    padded = jnp.pad(x, ((0, 0), (reach, 0) if back else (0, reach), (0, 0)))
    starts = (tap if back else reach - tap for tap in range(reach + 1))
    return [padded[:, start : start + x.shape[1]] for start in starts]


def _reaches(x: Array, taps: Array, positions: Array | None, back: bool) -> list[Array]:
    """For each of those shifts, [row, token, 1]: 1 where both tokens are in one document, or else 0.

    These are factors because a scan over layers would store the masks of `jnp.where` at the full size of x.
    """
    positions = (jnp.arange(x.shape[1])[None] if positions is None else positions)[:, :, None]
    of_readers = [positions] * taps.shape[-1] if back else _shifts(positions, taps, back=False)
    return [(each >= taps.shape[-1] - 1 - tap).astype(jnp.float32) for tap, each in enumerate(of_readers)]
