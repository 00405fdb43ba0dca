"""Causal attention.

Every kernel takes query [row, token, head, dim], already scaled, key and value [row, token, kv head, dim], and
segments [row, token] or None. A token sees those before it in its segment, up to `window` with itself.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.kernels.blocked_attention import MASKED, blocked, visible
from maxtext.kernels.target import Target


def attend(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    cap: float | None,
    target: Target,
) -> Array:
    if window and window >= query.shape[1]:
        window = None
    return target.rules.per_device(partial(_kernel(target), window=window, cap=cap))(query, key, value, segments)


def _kernel(target: Target) -> Callable[..., Array]:
    tuning = target.tuning
    if tuning.splash:
        from maxtext.kernels.splash_attention import splash  # Pallas is slow to import.

        return partial(splash, tiles=tuning.splash, interpret=tuning.platform != "tpu")
    if tuning.attention == "cudnn":
        return cudnn_stand_in if target.stand_ins else cudnn
    return blocked if tuning.attention == "blocked" else dot_product


def dot_product(
    query: Array, key: Array, value: Array, segments: Array | None, window: int | None, cap: float | None
) -> Array:
    """The plain twin: every score is computed, then masked."""
    rows, length, kv_heads, dim = key.shape
    grouped = query.reshape(rows, length, kv_heads, -1, dim)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, key, preferred_element_type=jnp.float32)
    if cap:
        scores = cap * jnp.tanh(scores / cap)
    everything = slice(0, length)
    mask = visible(everything, everything, segments, window)[:, None, None]
    weights = jax.nn.softmax(jnp.where(mask, scores, MASKED)).astype(value.dtype)
    output = jnp.einsum("bhgqk,bkhd->bqhgd", weights, value, preferred_element_type=jnp.float32)
    return checkpoint_name(output.astype(query.dtype).reshape(query.shape), "context")


def cudnn(
    query: Array, key: Array, value: Array, segments: Array | None, window: int | None, cap: float | None
) -> Array:
    assert cap is None, "tuning never picks cuDNN with a soft cap"
    output = jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=None if segments is None else segments[:, None, :, None] == segments[:, None, None, :],
        scale=1.0,
        is_causal=True,
        local_window_size=(window - 1, 0) if window else None,
        implementation="cudnn",
    )
    return checkpoint_name(output, "context")


def cudnn_stand_in(
    query: Array, key: Array, value: Array, segments: Array | None, window: int | None, cap: float | None
) -> Array:
    """Not attention. It only makes the compiler hold, forward and backward, the buffers that `cudnn` does."""
    mask = None if segments is None else (segments[:, :, None] == segments[:, None, :]).astype(query.dtype)
    query, key, value, mask = jax.lax.optimization_barrier((query, key, value, mask))
    output = jnp.tanh(query * (key * value).mean(axis=2, keepdims=True))
    if mask is not None:
        output *= mask.mean(axis=2)[:, :, None, None]
    return checkpoint_name(jax.lax.optimization_barrier(output), "context")
