"""The gated delta rule of KDA and Gated DeltaNet. For each head, with a state Z of [key, value] that starts at 0:

    Z = diag(exp(log_decay)) Z;    Z += beta k (v - Z^T k)^T;    output = Z^T q

Arguments are [batch, token, head, dim], except beta, which has a dim of 1. The result is float32. Gated DeltaNet's log
decay has a dim of 1 too, and each head of its queries and keys can serve several consecutive heads.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels.barrier import materialize
from maxtext.kernels.decays import document_starts, forgetting, scalar_decays
from maxtext.kernels.delta_chunks import Chunks, across_chunks, levels
from maxtext.kernels.matmul import exact_matmul, nn, nt, rounded, tn
from maxtext.kernels.tokamax_delta_rule import tokamax_delta_rule
from maxtext.layers.delta_rule.kernels import MOSAIC_TILE
from maxtext.specs.kernels import Tuning

AT_ONCE = 2**14  # Enough pairs of a token and a head to fill an accelerator.


def delta_rule(
    query: Array, key: Array, value: Array, log_decay: Array, beta: Array, segments: Array | None, tuning: Tuning
) -> Array:
    """Applies the tuning's delta rule kernel to one device's whole sequences.

    The state is reset at the start of each document of `segments` [batch, token].
    """
    starts = None
    if segments is not None:
        starts = document_starts(segments)
        log_decay = forgetting(log_decay, starts)
    if tuning.delta_kernel == "tokamax":
        return tokamax_delta_rule(query, key, value, log_decay, beta, starts)
    if tuning.delta_chunk == 1:
        return recurrent(query, key, value, log_decay, beta)
    return chunked(query, key, value, log_decay, beta, tuning.delta_chunk, fused=tuning.delta_kernel == "mosaic")


def recurrent(query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> Array:
    """Applies the delta rule one token at a time. This is the reference implementation."""
    return from_state(None, query, key, value, log_decay, beta)[1]


def from_state(
    state: Array | None, query: Array, key: Array, value: Array, log_decay: Array, beta: Array
) -> tuple[Array, Array]:
    """Runs the recurrence from `state` [batch, head, key, value], or zeros. Returns the last state and the output."""

    def one_token(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        query, key, value, log_decay, beta = token
        state = jnp.exp(log_decay)[..., None] * state
        state += (beta * key)[..., None] * (value - (key[..., None] * state).sum(-2))[..., None, :]
        return state, (query[..., None] * state).sum(-2)

    query, key = (_repeat_heads(x, value.shape[2]) for x in (query, key))
    tokens = tuple(x.astype(jnp.float32).swapaxes(0, 1) for x in (query, key, value, log_decay, beta))
    zero = jnp.zeros((key.shape[0], *key.shape[2:], value.shape[-1]), jnp.float32)
    state, outputs = jax.lax.scan(one_token, zero if state is None else state, tokens)
    return state, outputs.swapaxes(0, 1)


@partial(jax.jit, static_argnames=("size", "at_once", "fused"))  # So that all layers of a shape share one trace.
def chunked(
    query: Array,
    key: Array,
    value: Array,
    log_decay: Array,
    beta: Array,
    size: int,
    at_once: int = AT_ONCE,
    fused: bool = False,
) -> Array:
    """Applies the delta rule in chunks of `size` tokens, a power of two. The backward pass keeps one state a chunk.

    Only `across_chunks` is sequential. KDA's work inside the chunks needs many times the keys' memory, so it is done
    for about `at_once` pairs of a token and a head at a time. If there are more, the backward pass recomputes it.
    """
    batch, length, heads, value_dim = value.shape
    chunk_count, scalar_decay = -(-length // size), log_decay.shape[-1] == 1
    groups = 1 if scalar_decay else min(chunk_count, -(-batch * heads * chunk_count * size // at_once))
    group_size = -(-chunk_count // groups)
    groups = -(-chunk_count // group_size)

    def to_chunks(x: Array, multiple: int = MOSAIC_TILE if fused else 1) -> Array:
        """Pads x, with its last dimension to a `multiple`, and reshapes it to [chunk, batch, head, token, dim]."""
        x = jnp.pad(x, ((0, 0), (0, groups * group_size * size - length), (0, 0), (0, -x.shape[-1] % multiple)))
        return x.reshape(batch, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    query, key = (materialize(to_chunks(x)) for x in (query, key))  # Or XLA stores them in both orders.
    value = to_chunks(value)
    log_decay = to_chunks(log_decay, 1) if scalar_decay else to_chunks(log_decay)
    beta = to_chunks(beta, 1)
    operands = query, key, log_decay, beta
    if groups == 1:
        chunks = _inside_chunks(*operands)
    else:
        inside = jax.checkpoint(lambda group: _inside_chunks(*group), prevent_cse=False)
        grouped = jax.lax.map(inside, tuple(x.reshape(groups, group_size, *x.shape[1:]) for x in operands))
        chunks = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), grouped)
    output = across_chunks(Chunks(**chunks, values=(beta * value).astype(value.dtype)), fused)
    output = output.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, output.shape[-1])
    return output[:, :length, :, :value_dim].astype(jnp.float32)


def _inside_chunks(query: Array, key: Array, log_decay: Array, beta: Array) -> dict[str, Array]:
    """Returns the fields of `Chunks` that come from queries and keys. Arrays are [chunk, batch, head, token, dim]."""
    decayed = _with_scalar_decay if log_decay.shape[-1] == 1 else _with_channel_decay
    overlaps, scores, from_start, to_end = decayed(query, key, log_decay)
    queries, keys = (_repeat_heads(x.astype(jnp.float32), beta.shape[2]) for x in (query, key))
    return {
        "queries": (queries * from_start).astype(key.dtype),
        "scores": scores.astype(key.dtype),
        "overlaps": beta * overlaps,
        "reads": (keys * (beta * from_start)).astype(key.dtype),
        "keys": (keys * to_end).astype(key.dtype),
        "decays": from_start[..., -1, :],
    }


def _with_scalar_decay(query: Array, key: Array, log_decay: Array) -> tuple[Array, ...]:
    """Returns (overlaps, scores, from_start, to_end) for one decay a head, as in Gated DeltaNet.

    The first two are the dot products of keys with earlier keys and of queries with keys, each times the decay between
    the two tokens. The others are each token's decay from the chunk's start, and to its end.
    """
    earlier, up_to = (np.tri(key.shape[-2], k=diagonal, dtype=np.float32) for diagonal in (-1, 0))
    between, from_start, to_end = scalar_decays(log_decay)
    same_key = materialize(key)  # Or XLA would copy both matmuls' operands into one.
    dots = _dot_products(key, key), _dot_products(query, same_key)
    overlaps, scores = (_repeat_heads(x, log_decay.shape[2]) * between for x in dots)
    return overlaps * earlier, scores * up_to, from_start, to_end


def _with_channel_decay(query: Array, key: Array, log_decay: Array) -> tuple[Array, ...]:
    """Returns what `_with_scalar_decay` does for one decay a key channel, as in KDA: it lies inside the dot products.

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
    pairs = levels(size)
    dots = (_dot_products(left, right) * (pairs | pairs.swapaxes(1, 2))).sum(-3)
    scores = dots * (i > j) + jnp.eye(size) * (query * key).sum(-1, keepdims=True)
    return dots.mT * (i > j), scores, from_start, to_end


def _decay_over(spans: np.ndarray, log_decay: Array) -> Array:
    """Returns decays [chunk, batch, head, ..., token, dim], each accumulated over a span of tokens.

    The mask `spans` [..., token, token] says whose log decays each token sums.
    """
    *batch, size, dim = log_decay.shape
    flat = spans.astype(np.float32).reshape(-1, size)
    # Without the batch's dimensions on both operands, the matmul would transpose the decays there and back.
    sums = exact_matmul(jnp.broadcast_to(flat, (*batch, *flat.shape)), log_decay)
    return jnp.exp(sums).reshape(*batch, *spans.shape[:-1], dim)


@jax.custom_vjp
def _dot_products(a: Array, b: Array) -> Array:
    """Returns a @ b.T in float32. The gradient is rounded, or both operands would be copied to float32."""
    return nt(a, b)


def _dot_products_backward(operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    a, b = operands
    gradient = gradient.astype(a.dtype)
    return rounded(nn, gradient, b), rounded(tn, gradient, a)


_dot_products.defvjp(lambda a, b: (nt(a, b), (a, b)), _dot_products_backward)


def _repeat_heads(x: Array, heads: int) -> Array:
    return x if x.shape[2] == heads else jnp.repeat(x, heads // x.shape[2], axis=2)
