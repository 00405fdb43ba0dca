"""Blockwise attention in plain JAX, which skips the key blocks that the causal mask and the window rule out."""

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
KEEP_WEIGHTS_UP_TO = 1024  # For longer sequences, the backward pass recomputes the attention weights.


def visible(queries: slice, keys: slice, segments: Array | None, window: int | None) -> Array:
    """Returns the attention mask [batch or 1, query, key] between two ranges of positions."""
    distance = jnp.arange(queries.start, queries.stop)[:, None] - jnp.arange(keys.start, keys.stop)
    mask = (distance >= 0) & (distance < window) if window else distance >= 0
    return mask[None] if segments is None else mask & (segments[:, queries, None] == segments[:, None, keys])


def visible_from(position: Array, length: int, segments: Array | None, window: int | None) -> Array:
    """Returns the attention mask [batch or 1, key] of one query, whose position is a traced value."""
    distance = position - jnp.arange(length)
    mask = ((distance >= 0) & (distance < (window or length)))[None]
    return mask if segments is None else mask & (segments == segments[:, position, None])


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
    """Computes causal attention block by block. `attention.py` describes the arguments."""
    batch, length, kv_heads, dim = key.shape
    grouped = query.reshape(batch, length, kv_heads, -1, dim).transpose(0, 2, 3, 1, 4)
    sinks = None if sinks is None else sinks.reshape(kv_heads, -1)
    output = _attention(grouped, key.swapaxes(1, 2), value.swapaxes(1, 2), segments, sinks, window, cap)
    return output.transpose(0, 3, 1, 2, 4).reshape(*query.shape[:3], -1)


# From here on queries are [batch, kv head, group, token, dim], and keys and values [batch, kv head, token, dim].


def _blocks(length: int, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Yields each block of query positions, with the range of key positions that it can attend to."""
    size = MIN_BLOCK * -(-length // (MIN_BLOCK * MAX_BLOCKS))
    for start in range(0, length, size):
        stop = min(start + size, length)
        yield slice(start, stop), slice(max(start - window, 0) if window else 0, stop)


def _query_block(x: Array, queries: slice) -> Array:
    """Returns a block of x as [batch, kv head, group * token, dim], stacking the heads that share a KV head."""
    return x[:, :, :, queries].reshape(*x.shape[:2], -1, x.shape[-1])


def _sink_logits(sinks: Array, queries: slice) -> Array:
    """Repeats sinks [kv head, group] for each query of a block, as [kv head, group * token, 1]."""
    return jnp.repeat(sinks, queries.stop - queries.start, axis=1)[..., None]


def _join_blocks(blocks: list[Array], groups: int) -> Array:
    """Concatenates blocks in the layout of `_query_block` into [batch, kv head, group, token, dim]."""
    return jnp.concatenate([block.reshape(*block.shape[:2], groups, -1, block.shape[-1]) for block in blocks], axis=3)


def _scores(query: Array, key: Array, mask: Array, cap: float | None) -> tuple[Array, Array | None]:
    """Returns a block's masked logits, and the derivative of the soft cap at each, or None without a cap."""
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
    """Returns the output and the residuals, which include each query's max logit and inverse softmax sum."""
    groups, length = query.shape[2:4]
    outputs, statistics, saved_weights = [], [], []
    for queries, keys in _blocks(length, window):
        scores, slope = _scores(
            _query_block(query, queries), key[:, :, keys], visible(queries, keys, segments, window), cap
        )
        max_logit = scores.max(-1, keepdims=True)
        max_logit = max_logit if sinks is None else jnp.maximum(max_logit, _sink_logits(sinks, queries))
        weights = jnp.exp(scores - max_logit)  # Normalised after the matmul with the values, which is smaller.
        total = weights.sum(-1, keepdims=True)
        inverse_sum = 1 / (total if sinks is None else total + jnp.exp(_sink_logits(sinks, queries) - max_logit))
        outputs.append((nn(weights.astype(value.dtype), value[:, :, keys]) * inverse_sum).astype(query.dtype))
        statistics.append((max_logit, inverse_sum))
        saved_weights.append((weights, slope) if length <= KEEP_WEIGHTS_UP_TO else None)
    output, statistics = jax.tree.map(
        partial(checkpoint_name, name="context"), (_join_blocks(outputs, groups), statistics)
    )
    return output, (query, key, value, segments, sinks, output, statistics, saved_weights)


def _backward(window: int | None, cap: float | None, residuals: Any, d_output: Array) -> tuple[Any, ...]:
    """Returns the gradients as FlashAttention computes them, where delta is the sum of d_output * output."""
    query, key, value, segments, sinks, output, statistics, saved_weights = residuals
    (groups, length), dtype = query.shape[2:4], query.dtype
    delta = (d_output.astype(jnp.float32) * output).sum(-1, keepdims=True)
    d_queries, d_sinks = [], None if sinks is None else jnp.zeros_like(sinks)
    d_key, d_value = jnp.zeros(key.mT.shape), jnp.zeros(value.mT.shape)  # Transposed, as `tn` is faster that way round.
    for (queries, keys), (max_logit, inverse_sum), saved in zip(
        _blocks(length, window), statistics, saved_weights, strict=True
    ):
        block = _query_block(query, queries)
        if saved is None:
            # The barrier makes each block wait for the last, so that only one has its weights in memory.
            block, d_key, d_value = jax.lax.optimization_barrier((block, d_key, d_value))
            scores, slope = _scores(block, key[:, :, keys], visible(queries, keys, segments, window), cap)
            saved = jnp.exp(scores - max_logit), slope
        weights, slope = saved
        d_block = (_query_block(d_output, queries) * inverse_sum).astype(dtype)
        d_scores = weights * (nt(d_block, value[:, :, keys]) - _query_block(delta, queries) * inverse_sum)
        d_scores = (d_scores if slope is None else d_scores * slope).astype(dtype)
        d_queries.append(nn(d_scores, key[:, :, keys]).astype(dtype))
        if sinks is not None:
            sink_terms = jnp.exp(_sink_logits(sinks, queries) - max_logit) * inverse_sum * _query_block(delta, queries)
            d_sinks -= sink_terms.reshape(len(sink_terms), *sinks.shape, -1).sum((0, 3))
        padding = ((0, 0), (0, 0), (0, 0), (keys.start, length - keys.stop))
        d_key += jnp.pad(tn(block, d_scores), padding)
        d_value += jnp.pad(tn(d_block, weights.astype(dtype)), padding)
    d_key, d_value = jax.lax.optimization_barrier((d_key, d_value))
    return _join_blocks(d_queries, groups), d_key.mT.astype(dtype), d_value.mT.astype(dtype), None, d_sinks


_attention = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(5, 6))
_attention.defvjp(_forward, _backward)
