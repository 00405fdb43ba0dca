"""Attention in plain JAX in which a block of queries meets only the keys that the causal mask and window leave it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.kernels.matmul import nn, nt, tn

MASKED = -1e30
MIN_BLOCK = 128
MAX_BLOCKS = 16  # Blocks are unrolled, so compile time grows with their number.
KEEP_WEIGHTS_UP_TO = 1024  # In longer rows the backward pass computes the attention weights again.


def visible(queries: slice, keys: slice, segments: Array | None, window: int | None) -> Array:
    """[row or 1, query, key]"""
    distance = jnp.arange(queries.start, queries.stop)[:, None] - jnp.arange(keys.start, keys.stop)
    mask = (distance >= 0) & (distance < window) if window else distance >= 0
    return mask[None] if segments is None else mask & (segments[:, queries, None] == segments[:, None, keys])


def visible_from(place: Array, length: int, segments: Array | None, window: int | None) -> Array:
    """The same for one query, whose place is known only on the device: [row or 1, key]."""
    distance = place - jnp.arange(length)
    mask = ((distance >= 0) & (distance < (window or length)))[None]
    return mask if segments is None else mask & (segments == segments[:, place, None])


@partial(jax.jit, static_argnames=("window", "cap"))  # So that all layers of a shape share one trace.
def blocked(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    cap: float | None,
    sinks: Array | None = None,
) -> Array:
    rows, length, kv_heads, dim = key.shape
    grouped = query.reshape(rows, length, kv_heads, -1, dim).transpose(0, 2, 3, 1, 4)
    sinks = None if sinks is None else sinks.reshape(kv_heads, -1)
    output = _attention(grouped, key.swapaxes(1, 2), value.swapaxes(1, 2), segments, sinks, window, cap)
    return output.transpose(0, 3, 1, 2, 4).reshape(*query.shape[:3], -1)


# From here on queries are [row, kv head, group, token, dim], and keys and values [row, kv head, token, dim].


def _blocks(length: int, window: int | None) -> Iterator[tuple[slice, slice]]:
    size = MIN_BLOCK * -(-length // (MIN_BLOCK * MAX_BLOCKS))
    for start in range(0, length, size):
        stop = min(start + size, length)
        yield slice(start, stop), slice(max(start - window, 0) if window else 0, stop)


def _take(x: Array, queries: slice) -> Array:
    """A block, with the heads that share a key stacked as [row, kv head, group * token, dim]."""
    return x[:, :, :, queries].reshape(*x.shape[:2], -1, x.shape[-1])


def _of_queries(sinks: Array, queries: slice) -> Array:
    """[kv head, group] to [kv head, group * token, 1]"""
    return jnp.repeat(sinks, queries.stop - queries.start, axis=1)[..., None]


def _join(blocks: list[Array], groups: int) -> Array:
    return jnp.concatenate([block.reshape(*block.shape[:2], groups, -1, block.shape[-1]) for block in blocks], axis=3)


def _scores(query: Array, key: Array, mask: Array, cap: float | None) -> tuple[Array, Array | None]:
    """Masked scores, and the slope of the soft cap at each."""
    scores, slope = nt(query, key), None
    if cap:
        squashed = jnp.tanh(scores / cap)
        scores, slope = cap * squashed, 1 - squashed**2
    mask = jnp.tile(mask, (1, query.shape[2] // mask.shape[1], 1))
    return jnp.where(mask[:, None], scores, MASKED), slope


def _forward(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    sinks: Array | None,
    window: int | None,
    cap: float | None,
) -> tuple[Array, Any]:
    groups, length = query.shape[2:4]
    outputs, statistics, kept = [], [], []
    for queries, keys in _blocks(length, window):
        scores, slope = _scores(_take(query, queries), key[:, :, keys], visible(queries, keys, segments, window), cap)
        top = scores.max(-1, keepdims=True)
        top = top if sinks is None else jnp.maximum(top, _of_queries(sinks, queries))
        weights = jnp.exp(scores - top)  # Normalised after the product with the values, which is smaller.
        total = weights.sum(-1, keepdims=True)
        norm = 1 / (total if sinks is None else total + jnp.exp(_of_queries(sinks, queries) - top))
        outputs.append((nn(weights.astype(value.dtype), value[:, :, keys]) * norm).astype(query.dtype))
        statistics.append((top, norm))
        kept.append((weights, slope) if length <= KEEP_WEIGHTS_UP_TO else None)
    output, statistics = jax.tree.map(partial(checkpoint_name, name="context"), (_join(outputs, groups), statistics))
    return output, (query, key, value, segments, sinks, output, statistics, kept)


def _backward(window: int | None, cap: float | None, residuals: Any, d_output: Array) -> tuple[Any, ...]:
    query, key, value, segments, sinks, output, statistics, kept = residuals
    (groups, length), dtype = query.shape[2:4], query.dtype
    expected = (d_output.astype(jnp.float32) * output).sum(-1, keepdims=True)
    d_queries, d_sinks = [], None if sinks is None else jnp.zeros_like(sinks)
    d_key, d_value = jnp.zeros(key.mT.shape), jnp.zeros(value.mT.shape)  # Transposed, as `tn` is faster that way round.
    for (queries, keys), (top, norm), saved in zip(_blocks(length, window), statistics, kept, strict=True):
        block = _take(query, queries)
        if saved is None:
            # The barrier makes each block wait for the last, so that only one has its weights in memory.
            block, d_key, d_value = jax.lax.optimization_barrier((block, d_key, d_value))
            scores, slope = _scores(block, key[:, :, keys], visible(queries, keys, segments, window), cap)
            saved = jnp.exp(scores - top), slope
        weights, slope = saved
        d_block = (_take(d_output, queries) * norm).astype(dtype)
        d_scores = weights * (nt(d_block, value[:, :, keys]) - _take(expected, queries) * norm)
        d_scores = (d_scores if slope is None else d_scores * slope).astype(dtype)
        d_queries.append(nn(d_scores, key[:, :, keys]).astype(dtype))
        if sinks is not None:
            lost = jnp.exp(_of_queries(sinks, queries) - top) * norm * _take(expected, queries)
            d_sinks -= lost.reshape(len(lost), *sinks.shape, -1).sum((0, 3))
        padding = ((0, 0), (0, 0), (0, 0), (keys.start, length - keys.stop))
        d_key += jnp.pad(tn(block, d_scores), padding)
        d_value += jnp.pad(tn(d_block, weights.astype(dtype)), padding)
    d_key, d_value = jax.lax.optimization_barrier((d_key, d_value))
    return _join(d_queries, groups), d_key.mT.astype(dtype), d_value.mT.astype(dtype), None, d_sinks


_attention = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(5, 6))
_attention.defvjp(_forward, _backward)
