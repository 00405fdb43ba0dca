"""The gated delta rule of KDA and Gated DeltaNet. For each head, with a state Z of [key, value] that starts at 0:

    Z = diag(exp(log_decay)) Z;    Z += beta k (v - Z^T k)^T;    output = Z^T q

Arguments are [row, token, head, dim], except beta, which has a dim of 1. The result is float32. Gated DeltaNet's log
decay has a dim of 1 too, and each head of its queries and keys can serve several consecutive heads.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels.matmul import nn, nt, tn
from maxtext.kernels.tokamax_delta_rule import tokamax_delta_rule
from maxtext.specs.tuning import Tuning

FORGET = -1e4  # A log decay that leaves nothing of the state.
AT_ONCE = 2**14  # Enough pairs of a token and a head to fill an accelerator.


def delta_rule(
    query: Array, key: Array, value: Array, log_decay: Array, beta: Array, segments: Array | None, tuning: Tuning
) -> Array:
    """On one device's whole rows, by the tuning's kernel. The state starts anew with each document of `segments`."""
    starts = None
    if segments is not None:
        starts = jnp.diff(segments, axis=1, prepend=segments[:, :1]) != 0
        log_decay = jnp.where(starts[:, :, None, None], FORGET, log_decay)
    if tuning.delta_kernel == "tokamax":
        return tokamax_delta_rule(query, key, value, log_decay, beta, starts)
    if tuning.delta_chunk == 1:
        return recurrent(query, key, value, log_decay, beta)
    return chunked(query, key, value, log_decay, beta, tuning.delta_chunk)


def recurrent(query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> Array:
    """The plain twin: a token at a time."""
    return from_state(None, query, key, value, log_decay, beta)[1]


def from_state(
    state: Array | None, query: Array, key: Array, value: Array, log_decay: Array, beta: Array
) -> tuple[Array, Array]:
    """The same after earlier tokens, with the state that it leaves."""

    def one_token(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        query, key, value, log_decay, beta = token
        state = jnp.exp(log_decay)[..., None] * state
        state += (beta * key)[..., None] * (value - (key[..., None] * state).sum(-2))[..., None, :]
        return state, (query[..., None] * state).sum(-2)

    query, key = (_for_each_head(x, value.shape[2]) for x in (query, key))
    tokens = tuple(x.astype(jnp.float32).swapaxes(0, 1) for x in (query, key, value, log_decay, beta))
    zero = jnp.zeros((key.shape[0], *key.shape[2:], value.shape[-1]), jnp.float32)
    state, outputs = jax.lax.scan(one_token, zero if state is None else state, tokens)
    return state, outputs.swapaxes(0, 1)


@partial(jax.jit, static_argnames=("size", "at_once"))  # So that all layers of a shape share one trace.
def chunked(
    query: Array, key: Array, value: Array, log_decay: Array, beta: Array, size: int, at_once: int = AT_ONCE
) -> Array:
    """In chunks of `size` tokens, a power of two. The backward pass keeps one state a chunk.

    Only `_carry` takes the chunks in turn. The work inside them needs many times the keys' memory, so it is done for
    about `at_once` pairs of a token and a head at a time. If there are more, the backward pass does it again.
    """
    rows, length, heads, _ = value.shape
    count = -(-length // size)
    groups = min(count, -(-rows * heads * count * size // at_once))
    group = -(-count // groups)
    groups = -(-count // group)

    def cut(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, groups * group * size - length), (0, 0), (0, 0)))
        return x.reshape(rows, groups, group, size, *x.shape[2:]).transpose(1, 2, 0, 4, 3, 5)

    chunks = tuple(map(cut, (query, key, value, log_decay, beta)))
    inside = jax.checkpoint(_inside_chunks, prevent_cse=False) if groups > 1 else _inside_chunks
    parts = jax.lax.map(lambda group: inside(*group), chunks)
    queries, scores, *steps = (x.reshape(-1, *x.shape[2:]) for x in parts)
    states, written = _carry(*steps)
    output = nn(queries, states) + nn(scores, written)
    return output.transpose(1, 0, 3, 2, 4).reshape(rows, -1, heads, value.shape[-1])[:, :length]


def _inside_chunks(query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> tuple[Array, ...]:
    """All that does not depend on the state. Arrays are [chunk, row, head, token, dim]."""
    dtype, decayed = value.dtype, _by_head if log_decay.shape[-1] == 1 else _by_channel
    overlaps, scores, from_start, to_end = decayed(query, key, log_decay)
    query, key = (_for_each_head(x, value.shape[2]) for x in (query, key))
    inverse = _inverse(beta * overlaps).astype(dtype)
    reads, values = (nn(inverse, (beta * x).astype(dtype)) for x in (key * from_start, value))
    parts = query * from_start, scores, reads, key * to_end, values
    return *(x.astype(dtype) for x in parts), from_start[..., -1, :]


def _by_head(query: Array, key: Array, log_decay: Array) -> tuple[Array, ...]:
    """The products of keys with earlier keys and of queries with keys, each times the decay between the two tokens.

    Then each token's decay from the chunk's start, and to its end. Each decay is summed over its own span, as a
    difference of running sums would lose the small ones after a large one.
    """
    i, j = np.indices((key.shape[-2],) * 2)
    between = jnp.exp(_exact((j <= i).astype(np.float32), jnp.where(i > j, log_decay, 0)))
    overlaps, scores = (_for_each_head(nt(x, key), log_decay.shape[2]) * between for x in (key, query))
    from_start = between[..., :1] * jnp.exp(log_decay[..., :1, :])
    return jnp.where(i > j, overlaps, 0), jnp.where(i >= j, scores, 0), from_start, between[..., -1, :, None]


def _by_channel(query: Array, key: Array, log_decay: Array) -> tuple[Array, ...]:
    """The same where the decay is inside the products.

    Token i meets an earlier token j through the decay between them. As exp(sum to i) / exp(sum to j) that overflows, so
    pairs are taken level by level: at each, j is in the first half of a block and i in its second, and the decay is
    split at the block's middle into two factors that are both at most 1.

    One batched matmul serves all levels, and both results: queries meet earlier keys below its diagonal, and keys meet
    later keys above it.
    """
    size, dtype = key.shape[-2], key.dtype
    i, j = np.indices((size, size))
    halves = 1 << np.arange(size.bit_length() - 1)[:, None, None]
    second = i[:, :1] // halves % 2 == 1  # [level, token, 1]
    to_middle = (i // halves == j // halves) & np.where(second, j <= i, j > i)
    decay, from_start, to_end = (_decay_over(spans, log_decay) for spans in (to_middle, j <= i, j > i))

    queries, keys = query[..., None, :, :], key[..., None, :, :]
    left, right = ((x * decay).astype(dtype) for x in (jnp.where(second, queries, keys), keys))
    pairs = _levels(size)
    products = (nt(left, right) * (pairs | pairs.swapaxes(1, 2))).sum(-3)
    scores = products * (i > j) + jnp.eye(size) * (query * key).sum(-1, keepdims=True)
    return products.mT * (i > j), scores, from_start, to_end


def _decay_over(spans: np.ndarray, log_decay: Array) -> Array:
    """[chunk, row, head, ..., token, dim], where `spans` [..., token, token] says whose decays each token gets."""
    *batch, size, dim = log_decay.shape
    flat = spans.astype(np.float32).reshape(-1, size)
    # Without the batch's dimensions on both operands, the matmul would transpose the decays there and back.
    sums = _exact(jnp.broadcast_to(flat, (*batch, *flat.shape)), log_decay)
    return jnp.exp(sums).reshape(*batch, *spans.shape[:-1], dim)


def _for_each_head(x: Array, heads: int) -> Array:
    return x if x.shape[2] == heads else jnp.repeat(x, heads // x.shape[2], axis=2)


def _levels(size: int) -> np.ndarray:
    """[level, i, j]. For blocks of 2, 4, 8, ... tokens: whether i is in a block's second half, and j in its first."""
    i, j = np.indices((size, size))
    return (i > j) & ((i ^ j) >> np.arange(size.bit_length() - 1)[:, None, None] == 1)


def _exact(a: Array | np.ndarray, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """Of I + a strictly lower triangle. Each level joins the inverses of the two halves of its blocks."""
    size = lower.shape[-1]
    levels = jnp.asarray(_levels(size), jnp.float32)

    def joined(inverse: Array, pairs: Array) -> tuple[Array, None]:
        return inverse - _exact(inverse, _exact(pairs * lower, inverse)), None

    return jax.lax.scan(joined, jnp.eye(size) - levels[:1].sum(0) * lower, levels[1:])[0]


_inverse.defjvps(lambda change, inverse, _: -_exact(inverse, _exact(change, inverse)))


@jax.custom_vjp
def _carry(reads: Array, keys: Array, values: Array, decays: Array) -> tuple[Array, Array]:
    """The state at each chunk's start, and what its tokens write: `values`, less what they read from that state."""

    def one_chunk(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        reads, keys, values, decay = chunk
        start = state.astype(keys.dtype)
        written = (values - nn(reads, start)).astype(keys.dtype)
        return decay[..., None] * state + tn(keys, written), (start, written)

    zero = jnp.zeros((*keys.shape[1:3], keys.shape[-1], values.shape[-1]), jnp.float32)
    return jax.lax.scan(one_chunk, zero, (reads, keys, values, decays))[1]


def _carry_forward(reads: Array, keys: Array, values: Array, decays: Array) -> tuple[Any, Any]:
    results = _carry(reads, keys, values, decays)
    return results, (reads, keys, decays, *results)


def _carry_backward(kept: tuple[Array, ...], gradients: tuple[Array, Array]) -> tuple[Array, ...]:
    """By hand, so that this loop too has only the two products that the next chunk waits for."""
    reads, keys, decays, states, written = kept
    dtype = keys.dtype

    def one_chunk(d_state: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        reads, keys, decay, d_start, d_written = chunk
        d_end = d_state.astype(dtype)
        d_values = (d_written + nn(keys, d_end)).astype(dtype)
        return decay[..., None] * d_state + d_start - tn(reads, d_values), (d_end, d_values)

    zero = jnp.zeros(states.shape[1:], jnp.float32)
    d_ends, d_values = jax.lax.scan(one_chunk, zero, (reads, keys, decays, *gradients), reverse=True)[1]
    d_reads, d_keys = -nt(d_values, states), nt(written, d_ends)
    d_decays = (d_ends.astype(jnp.float32) * states).sum(-1)
    d_decays = d_decays.sum(-1, keepdims=True) if decays.shape[-1] == 1 else d_decays
    return d_reads.astype(dtype), d_keys.astype(dtype), d_values, d_decays


_carry.defvjp(_carry_forward, _carry_backward)
