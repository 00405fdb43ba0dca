"""Operations that a part's `forward` can call. Each works on any mesh, and keeps packed documents apart."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from maxtext.kernels.convolution import silu_convolution as convolution_kernel
from maxtext.kernels.embedding import embed_tokens
from maxtext.kernels.split_matmul import split_matmul
from maxtext.layers.attention.keys import RopeSpec
from maxtext.layers.attention.rope import rotation
from maxtext.layers.mlp.forward import ACTIVATIONS
from maxtext.models.context import Context


def embed(table: Array, ids: Array, context: Context, scale: float = 1.0, dtype: Any = None) -> Array:
    """Looks up ids [sequence, token] in a weight whose dimensions are named vocab and embed."""
    rules = context.target.rules
    vectors = embed_tokens(table, ids, rules) * scale
    return rules.place_stream(vectors.astype(dtype or vectors.dtype))


def activation(name: str, x: Array) -> Array:
    """Applies one of the functions that mlp_activations can name."""
    return ACTIVATIONS[name](x)


def float32_matmul(x: Array, kernel: Array, context: Context) -> Array:
    """Multiplies x by a narrow weight, such as a router's, at float32 precision."""
    kernel = context.target.rules.gather(kernel, jnp.float32)
    if x.dtype == jnp.bfloat16 and context.target.tuning.platform == "gpu":
        return split_matmul(x, kernel)
    return jnp.matmul(x.astype(jnp.float32), kernel, precision="highest")


def rope(x: Array, context: Context, theta: float = 10_000.0) -> Array:
    """Applies rotary position embeddings to x [sequence, token, head, dim], pairing element i with i + dim / 2."""
    return rotation(RopeSpec(theta), x.shape[-1], context.positions)(x).astype(x.dtype)


def delayed(x: Array, count: int, context: Context, name: str) -> list[Array]:
    """Returns x [sequence, token, ...] delayed by 0, 1, ... `count` tokens, with zeros before a document's start.

    During generation, the earlier tokens come from the cache's entry `name`, which must be Buffer(count, ...).
    """
    length = x.shape[1]
    if context.cache is None:
        joined = jnp.pad(x, [(0, 0), (count, 0)] + [(0, 0)] * (x.ndim - 2))
    else:
        joined = after_cached(name, x, context)
    positions = jnp.expand_dims(context.positions, tuple(range(2, x.ndim)))
    return [jnp.where(positions >= back, joined[:, count - back :][:, :length], 0) for back in range(count + 1)]


def silu_convolution(x: Array, taps: Array, context: Context, name: str, bias: Array | None = None) -> Array:
    """Applies a causal depthwise convolution with taps [channel, 1, tap] to x [sequence, token, channel], then SiLU.

    During generation, the earlier tokens come from the cache's entry `name`, which must be Buffer(taps - 1, channels).
    """
    if context.cache is None:
        return convolution_kernel(x, taps, context.positions, bias)
    joined = after_cached(name, x, context)
    return convolution_kernel(joined, taps, None, bias)[:, joined.shape[1] - x.shape[1] :]


def appended(name: str, x: Array, context: Context) -> Array:
    """Writes x [sequence, token, ...] into the cache's entry `name` at its positions, and returns that whole entry.

    Padding is written too. Real tokens replace it before any query can see it.
    """
    assert context.cache is not None
    places = jnp.arange(len(x))[:, None], context.positions
    held = context.cache[name]
    context.cache[name] = held.at[places].set(x.astype(held.dtype), mode="drop", unique_indices=True)
    return context.cache[name]


def after_cached(name: str, x: Array, context: Context) -> Array:
    """Returns x after the cached tokens, and caches the latest. A sequence's real tokens come before its padding."""
    assert context.cache is not None
    earlier = context.cache[name]
    joined = jnp.concatenate([earlier.astype(x.dtype), x], axis=1)
    latest = context.real.sum(1)[:, None] + jnp.arange(earlier.shape[1])
    context.cache[name] = joined[jnp.arange(len(x))[:, None], latest].astype(earlier.dtype)
    return joined
