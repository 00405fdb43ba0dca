"""The short causal convolution before linear attention and Mamba-2, with its SiLU."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.barrier import materialize


@jax.custom_vjp
def silu_convolution(x: Array, taps: Array, positions: Array | None, bias: Array | None = None) -> Array:
    """Returns SiLU of a depthwise causal convolution of x [batch, token, channel].

    It is computed in float32 and returned in the dtype of x. `taps` is [channel, 1, tap]. The last tap multiplies the
    current token, and no tap reads before position 0 of a document.
    """
    return jax.nn.silu(_convolve(x, taps, positions, bias)).astype(x.dtype)


def _backward(operands: Any, d_output: Array) -> tuple[Array, Array, None, Array | None]:
    """Computes the gradients from the operands alone, and sums those of all taps in one sweep over the tokens."""
    x, taps, positions, bias = operands
    (d_sum,) = jax.vjp(jax.nn.silu, _convolve(*operands))[1](d_output.astype(jnp.float32))
    d_sum = materialize(d_sum.astype(x.dtype))  # Or XLA would compute it again for each tap.
    later = zip(_shifts(d_sum, taps, back=False), _document_masks(x, taps, positions, back=False), strict=True)
    d_terms = [d_later.astype(jnp.float32) * mask for d_later, mask in later]
    d_x = reduce(jnp.add, (term * taps[:, 0, tap] for tap, term in enumerate(d_terms)))
    d_taps = jnp.stack([(term * x).sum((0, 1)) for term in d_terms], -1)[:, None]
    d_bias = None if bias is None else d_sum.sum((0, 1), dtype=jnp.float32).astype(bias.dtype)
    return d_x.astype(x.dtype), d_taps.astype(taps.dtype), None, d_bias


silu_convolution.defvjp(lambda *operands: (silu_convolution(*operands), operands), _backward)


def _convolve(x: Array, taps: Array, positions: Array | None, bias: Array | None) -> Array:
    earlier = zip(_shifts(x, taps, back=True), _document_masks(x, taps, positions, back=True), strict=True)
    terms = (shifted.astype(jnp.float32) * mask * taps[:, 0, tap] for tap, (shifted, mask) in enumerate(earlier))
    total = reduce(jnp.add, terms)
    return total if bias is None else total + bias


def _shifts(x: Array, taps: Array, back: bool) -> list[Array]:
    """Returns one zero-padded shift of x for each tap.

    With `back`, each token gets the earlier token that the tap reads. Otherwise it gets the later token that reads it.
    """
    reach = taps.shape[-1] - 1
    padded = jnp.pad(x, ((0, 0), (reach, 0) if back else (0, reach), (0, 0)))
    starts = (tap if back else reach - tap for tap in range(reach + 1))
    return [padded[:, start : start + x.shape[1]] for start in starts]


def _document_masks(x: Array, taps: Array, positions: Array | None, back: bool) -> list[Array]:
    """Returns a mask [batch, token, 1] for each of `_shifts`: 1 where both tokens are in one document, or else 0.

    The masks are float factors because a layer scan would store the masks of `jnp.where` at the full size of x.
    """
    positions = (jnp.arange(x.shape[1])[None] if positions is None else positions)[:, :, None]
    reader_positions = [positions] * taps.shape[-1] if back else _shifts(positions, taps, back=False)
    return [(shifted >= taps.shape[-1] - 1 - tap).astype(jnp.float32) for tap, shifted in enumerate(reader_positions)]
