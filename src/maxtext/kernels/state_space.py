"""Mamba-2's state space model (arXiv 2405.21060). For each head, with a state Z of [key, value] that starts at 0:

    Z = exp(log_decay) Z + k v^T;    output = Z^T q

The paper's C and B are the queries and keys, and its x times the step is the value. Arguments are [batch, token, head,
dim], with a dim of 1 for the log decay. Each head of queries and keys serves a group of consecutive heads.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels.barrier import materialize
from maxtext.kernels.decays import document_starts, forgetting, scalar_decays
from maxtext.kernels.matmul import nn, nt, rounded, tn

CHUNKS_AT_ONCE = 1024  # The work of one matmul across chunks grows with the square of their number.


def state_space(query: Array, key: Array, value: Array, log_decay: Array, segments: Array | None, chunk: int) -> Array:
    """Runs the model on one device's whole sequences, in chunks of `chunk` tokens.

    The state is reset at the start of each document of `segments` [batch, token].
    """
    if segments is not None:
        log_decay = forgetting(log_decay, document_starts(segments))
    if chunk == 1:
        return from_state(None, query, key, value, log_decay)[1]
    return chunked(query, key, value, log_decay, chunk)


def from_state(state: Array | None, query: Array, key: Array, value: Array, log_decay: Array) -> tuple[Array, Array]:
    """Takes one token at a time, from `state` [batch, head, key, value] or zeros. This is the reference implementation.

    It returns the last state and the output, in float32.
    """
    batch, _, heads, value_dim = value.shape

    def one_token(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        query, key, value, log_decay = token
        query, key = (jnp.repeat(x, heads // x.shape[1], axis=1)[..., None] for x in (query, key))
        state = jnp.exp(log_decay)[..., None] * state + key * value[..., None, :]
        return state, (query * state).sum(-2)

    tokens = tuple(x.astype(jnp.float32).swapaxes(0, 1) for x in (query, key, value, log_decay))
    zero = jnp.zeros((batch, heads, key.shape[-1], value_dim), jnp.float32)
    state, outputs = jax.lax.scan(one_token, zero if state is None else state, tokens)
    return state, outputs.swapaxes(0, 1)


@partial(jax.jit, static_argnames=("size", "at_once"))  # So that all layers of a shape share one trace.
def chunked(
    query: Array, key: Array, value: Array, log_decay: Array, size: int, at_once: int = CHUNKS_AT_ONCE
) -> Array:
    """Computes the same by matmuls alone, with no loop: masked attention in each chunk, and states between chunks.

    Values and states are held transposed. The heads of a group then lie together as the rows of one matrix, so queries
    and keys are never repeated for them.
    """
    batch, length, heads, value_dim = value.shape
    count, groups = -(-length // size), key.shape[2]

    def to_chunks(x: Array) -> Array:
        """Pads x, and reshapes it to [batch, chunk, group, head of the group, dim, token]."""
        x = jnp.pad(x, ((0, 0), (0, count * size - length), (0, 0), (0, 0)))
        return jnp.moveaxis(x.reshape(batch, count, size, groups, -1, x.shape[-1]), 2, -1)

    query, key, value, log_decay = map(to_chunks, (query, key, value, log_decay))
    query, key = query[:, :, :, 0].mT, key[:, :, :, 0]
    between, from_start, to_end = scalar_decays(log_decay.mT)
    scores = _product(query, key.mT) * np.tri(size, dtype=np.float32)
    inside = _product(value, (scores[:, :, :, None] * between).astype(value.dtype))

    written = _product(jax.lax.collapse((value * to_end.mT).astype(value.dtype), 3, 5), key)
    totals = log_decay.sum(-1).reshape(batch, count, heads)
    states = _states_at_starts(written.reshape(batch, count, heads, -1), totals, at_once)
    carried = _product(states.reshape(written.shape), query).reshape(value.shape)

    output = (inside + carried * from_start.mT).astype(value.dtype)
    output = jnp.moveaxis(output, -1, 2).reshape(batch, -1, heads * value_dim)[:, :length]
    # Or XLA would save the output in the chunks' order, and transpose it for each of its uses.
    return materialize(output).reshape(batch, length, heads, value_dim)


def _states_at_starts(written: Array, log_decay: Array, at_once: int) -> Array:
    """Returns the state at each chunk's start, from what each adds by its end, [batch, chunk, head, element].

    `log_decay` [batch, chunk, head] is over the whole chunk. More than `at_once` chunks are taken in blocks, and the
    blocks are then treated as chunks.
    """
    batch, count, heads = log_decay.shape
    blocks = -(-count // at_once)
    size = -(-count // blocks)

    def to_blocks(x: Array) -> Array:
        """Pads x, and reshapes it to [batch, block, head, chunk, element]."""
        x = jnp.pad(x, ((0, 0), (0, blocks * size - count), (0, 0), (0, 0)))
        return x.reshape(batch, blocks, size, heads, -1).swapaxes(2, 3)

    def a_chunk_later(x: Array, first: float) -> Array:
        return jnp.pad(x[:, :, :, :-1], ((0, 0), (0, 0), (0, 0), (1, 0), (0, 0)), constant_values=first)

    written, log_decay = to_blocks(written), to_blocks(log_decay[..., None])
    between, from_start, to_end = scalar_decays(log_decay)
    weights = a_chunk_later(between * np.tri(size, dtype=np.float32), 0)
    states = _weighted_sums(weights.astype(written.dtype), written)
    if blocks > 1:
        by_block = (to_end * written).sum(3).astype(written.dtype)
        earlier = _states_at_starts(by_block, log_decay.sum((3, 4)), at_once)
        states = (states + a_chunk_later(from_start, 1) * earlier[:, :, :, None]).astype(written.dtype)
    return states.swapaxes(2, 3).reshape(batch, blocks * size, heads, -1)[:, :count]


@jax.custom_vjp
def _product(a: Array, b: Array) -> Array:
    """Returns a @ b.T in the operands' dtype, and likewise its gradients."""
    return rounded(nt, a, b)


@jax.custom_vjp
def _weighted_sums(weights: Array, rows: Array) -> Array:
    """Returns weights @ rows in the operands' dtype, and likewise its gradients."""
    return rounded(nn, weights, rows)


_product.defvjp(
    lambda a, b: (_product(a, b), (a, b)),
    lambda operands, gradient: (rounded(nn, gradient, operands[1]), rounded(tn, gradient, operands[0])),
)
_weighted_sums.defvjp(
    lambda weights, rows: (_weighted_sums(weights, rows), (weights, rows)),
    lambda operands, gradient: (rounded(nt, gradient, operands[1]), rounded(tn, operands[0], gradient)),
)
