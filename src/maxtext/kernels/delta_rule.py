"""The gated delta rule of Kimi delta attention (KDA). For each head, with a state Z of [key, value] that starts at 0:

    Z = diag(exp(log_decay)) Z;    Z += beta k (v - Z^T k)^T;    output = Z^T q

Arguments are [row, token, head, dim], except beta, which has a dim of 1. The result is float32.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels.matmul import nn, nt, tn
from maxtext.specs.tuning import Tuning

FORGET = -1e4  # A log decay that leaves nothing of the state.


def delta_rule(
    query: Array, key: Array, value: Array, log_decay: Array, beta: Array, segments: Array | None, tuning: Tuning
) -> Array:
    """On one device's whole rows, by the tuning's kernel. The state starts anew with each document of `segments`."""
    if segments is not None:
        starts = jnp.diff(segments, axis=1, prepend=segments[:, :1]) != 0
        log_decay = jnp.where(starts[:, :, None, None], FORGET, log_decay)
    if tuning.delta_chunk == 1:
        return recurrent(query, key, value, log_decay, beta)
    return chunked(query, key, value, log_decay, beta, tuning.delta_chunk)


def recurrent(query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> Array:
    """The plain twin: a token at a time."""

    def one_token(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        query, key, value, log_decay, beta = token
        state = jnp.exp(log_decay)[..., None] * state
        state += (beta * key)[..., None] * (value - (key[..., None] * state).sum(-2))[..., None, :]
        return state, (query[..., None] * state).sum(-2)

    tokens = tuple(x.astype(jnp.float32).swapaxes(0, 1) for x in (query, key, value, log_decay, beta))
    return jax.lax.scan(one_token, _zero_state(key, value), tokens)[1].swapaxes(0, 1)


def chunked(query: Array, key: Array, value: Array, log_decay: Array, beta: Array, size: int) -> Array:
    """A chunk of `size` tokens, a power of two, at a time. The backward pass keeps one state a chunk."""
    rows, length, heads, _ = key.shape

    def cut(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, -length % size), (0, 0), (0, 0)))
        return x.reshape(rows, -1, size, heads, x.shape[-1]).transpose(1, 0, 3, 2, 4)

    chunks = tuple(map(cut, (query, key, value, log_decay, beta)))
    _, output = jax.lax.scan(jax.checkpoint(_one_chunk, prevent_cse=False), _zero_state(key, value), chunks)
    return output.transpose(1, 0, 3, 2, 4).reshape(rows, -1, heads, value.shape[-1])[:, :length]


def _zero_state(key: Array, value: Array) -> Array:
    return jnp.zeros((key.shape[0], *key.shape[2:], value.shape[-1]), jnp.float32)


def _one_chunk(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
    """Arrays are [row, head, token, dim].

    Token i meets an earlier token j through the decay between them. As exp(sum to i) / exp(sum to j) that overflows, so
    pairs are taken level by level: at each, j is in the first half of a block and i in its second, and the decay is
    split at the block's middle into two factors that are both at most 1.
    """
    query, key, value, log_decay, beta = chunk
    size, dtype = key.shape[-2], value.dtype
    i, j = np.indices((size, size))
    halves = 1 << np.arange(size.bit_length() - 1)[:, None, None]
    levels = (i > j) & ((i ^ j) // halves == 1)
    # The tokens whose decays lie between each token and the middle of its block, then the chunk's start and its end.
    to_middle = (i // halves == j // halves) & np.where(i // halves % 2, j <= i, j > i)
    spans = np.concatenate([to_middle, [j <= i], [j > i]]).astype(np.float32)
    decays = jnp.exp(jnp.einsum("lij,rhjd->lrhid", spans, log_decay, precision="highest"))
    keys, queries = ((x * decays).astype(dtype) for x in (key, query))

    overlaps = jnp.where(levels[:, None, None], nt(keys[:-2], keys[:-2]), 0) * beta
    scores = jnp.where(levels[:, None, None], nt(queries[:-2], keys[:-2]), 0).sum(0)
    scores += np.eye(size, dtype=np.float32) * (query * key).sum(-1, keepdims=True)

    # The inverse of I + overlaps. Each level joins the inverses of the two halves of its blocks.
    inverse = jnp.eye(size) - overlaps[0]
    for overlap in jnp.unstack(overlaps)[1:]:
        inverse -= jnp.matmul(inverse, jnp.matmul(overlap, inverse, precision="highest"), precision="highest")

    start = state.astype(dtype)
    written = nn(inverse.astype(dtype), (beta * (value - nn(keys[-2], start))).astype(dtype)).astype(dtype)
    output = nn(queries[-2], start) + nn(scores.astype(dtype), written)
    return decays[-2, :, :, -1, :, None] * state + tn(keys[-1], written), output
