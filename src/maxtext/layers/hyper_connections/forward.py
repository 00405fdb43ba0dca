"""The forward pass of manifold-constrained hyper-connections. The mappings and their sums are in float32."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.layers.hyper_connections.keys import MhcSpec
from maxtext.layers.ops import float32_matmul
from maxtext.models.context import Context


def connect(
    mhc: MhcSpec, norm_epsilon: float, weights: Any, stream: Array, branch: Callable[[Array], Array], context: Context
) -> Array:
    """Returns the streams [sequence, token, stream * emb] after the sublayer `branch`."""
    count, place = mhc.streams, context.target.rules.place_stream
    read, write, mix = _logits(weights, stream, (count, count, count * count), norm_epsilon, context)
    output = branch(place(_read(stream, read, mhc.epsilon)))
    mix = sinkhorn(mix.reshape(*mix.shape[:2], count, count), mhc.sinkhorn_iterations, mhc.epsilon)
    # Products and sums, unlike a matmul this narrow, fuse into one pass over the streams.
    new = 2 * jax.nn.sigmoid(write)[..., None] * output[:, :, None]
    for number, old in enumerate(jnp.split(stream, count, axis=2)):
        new += mix[:, :, number, :, None] * old[:, :, None]
    return place(new.astype(stream.dtype).reshape(stream.shape))


def collapse(mhc: MhcSpec, norm_epsilon: float, weights: Any, stream: Array, context: Context) -> Array:
    """Returns the weighted sum of the streams that follows the last layer."""
    (read,) = _logits(weights, stream, (mhc.streams,), norm_epsilon, context)
    return context.target.rules.place_stream(_read(stream, read, mhc.epsilon))


def sinkhorn(logits: Array, iterations: int, epsilon: float) -> Array:
    """Returns nearly doubly stochastic matrices for logits [..., row, column], by Sinkhorn-Knopp iterations."""

    def normalized(matrices: Array, axis: int) -> Array:
        # Unlike a reduction, a sum of slices fuses with what follows, so that an iteration needs few kernels.
        return matrices / sum(jnp.split(matrices, len(matrices), axis), epsilon)

    def iteration(_: int, matrices: Array) -> Array:
        return normalized(normalized(matrices, 1), 0)

    # The matrices are too small for a vector unit, so the tokens take the last axis.
    first = jnp.moveaxis(jax.nn.softmax(logits) + epsilon, (-2, -1), (0, 1))
    last = jax.lax.fori_loop(1, iterations, jax.checkpoint(iteration, prevent_cse=False), normalized(first, 0))
    return jnp.moveaxis(last, (0, 1), (-2, -1))


def _logits(weights: Any, stream: Array, sizes: Sequence[int], norm_epsilon: float, context: Context) -> list[Array]:
    """Returns the logits of mappings of these sizes, from the RMS-normalized streams.

    The norm's factor is applied after the matmul, so that no normalized copy of the streams is made.
    """
    factor = jax.lax.rsqrt(jnp.square(stream.astype(jnp.float32)).mean(2, keepdims=True) + norm_epsilon)
    dynamic = context.target.rules.place_stream(float32_matmul(stream, weights.kernel[...], context)) * factor
    parts = (jax.lax.split(each, sizes, axis=each.ndim - 1) for each in (dynamic, weights.bias[...]))
    return [own * gain + bias for own, bias, gain in zip(*parts, weights.gains[...], strict=True)]


def _read(stream: Array, logits: Array, epsilon: float) -> Array:
    shares = jax.nn.sigmoid(logits) + epsilon
    terms = (shares[..., number, None] * each for number, each in enumerate(jnp.split(stream, shares.shape[2], axis=2)))
    return sum(terms, jnp.zeros(())).astype(stream.dtype)
