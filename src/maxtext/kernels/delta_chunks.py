"""The sequential part of the chunked delta rule. With the state Z at a chunk's start, each chunk computes:

    written = (I + overlaps)^-1 (values - reads Z)
    output = queries Z + scores written
    Z = decays Z + keys^T written

The state and the triangular inverse are computed in float32, and rounded only as operands of a matmul.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.kernels.matmul import exact_matmul, nn, nt, rounded, tn

SMALL_BLOCK = 16  # A matmul of smaller blocks than this takes no less time.


class Chunks(NamedTuple):
    """The operands that do not depend on the state, each as [chunk, batch, head, token, dim]."""

    queries: Array  # Decayed from the chunk's start.
    scores: Array  # [token, token]: each query's dot product with keys up to its own, decayed between them.
    overlaps: Array  # [token, token]: each key's decayed dot product with earlier keys, times beta, in float32.
    reads: Array  # The keys, decayed from the chunk's start, times beta.
    keys: Array  # Decayed to the chunk's end.
    values: Array  # Times beta.
    decays: Array  # [chunk, batch, head, key or 1]: over the whole chunk, in float32.


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def across_chunks(chunks: Chunks, fused: bool) -> Array:
    """Returns the output [chunk, batch, head, token, value], in the values' dtype or float32.

    `fused` selects the Mosaic GPU kernels in place of the scans.
    """
    return _forward(chunks, fused)[0]


def _forward(chunks: Chunks, fused: bool) -> tuple[Array, Any]:
    # A remat policy that keeps the output keeps this too: it is smaller, and takes more kernels than all the rest.
    inverse = checkpoint_name(_inverse(chunks.overlaps).astype(chunks.keys.dtype), "context")
    output, states, written = (_mosaic().forward if fused else _forward_loop)(chunks, inverse)
    return output, (chunks._replace(overlaps=None, values=None), inverse, states, written)  # type: ignore[arg-type]


def _backward(fused: bool, residuals: Any, d_output: Array) -> tuple[Chunks]:
    """Computes the gradients without differentiating through the inverse, and with only sequential work in the scan."""
    chunks, inverse, states, written = residuals
    d_output = d_output.astype(written.dtype)
    d_ends, d_values, d_decays = (_mosaic().backward if fused else _backward_loop)(chunks, inverse, states, d_output)
    gradients = Chunks(
        queries=rounded(nt, d_output, states),
        scores=rounded(nt, d_output, written),
        overlaps=-rounded(nt, d_values, written).astype(jnp.float32),
        reads=-rounded(nt, d_values, states),
        keys=rounded(nt, written, d_ends),
        values=d_values,
        decays=d_decays.sum(-1, keepdims=True) if chunks.decays.shape[-1] == 1 else d_decays,
    )
    return (gradients,)


across_chunks.defvjp(_forward, _backward)


def _mosaic() -> Any:
    from maxtext.kernels import mosaic_delta_rule  # Mosaic GPU is slow to import.

    return mosaic_delta_rule


def _forward_loop(chunks: Chunks, inverse: Array) -> tuple[Array, Array, Array]:
    """Returns the output, the state at each chunk's start, and the value that each token writes to the state."""
    dtype = inverse.dtype

    def one_chunk(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        reads, values, keys, decay = chunk
        start = state.astype(dtype)
        written = (values - nn(reads, start)).astype(dtype)
        return decay[..., None] * state + tn(keys, written), (start, written)

    solved = (rounded(nn, inverse, x) for x in (chunks.reads, chunks.values))
    zero = _empty_state(chunks.keys, chunks.values)
    states, written = jax.lax.scan(one_chunk, zero, (*solved, chunks.keys, chunks.decays))[1]
    return nn(chunks.queries, states) + nn(chunks.scores, written), states, written


def _backward_loop(chunks: Chunks, inverse: Array, states: Array, d_output: Array) -> tuple[Array, Array, Array]:
    """Returns the gradients of the state at each chunk's end, of the values, and of each key channel's decay."""
    dtype = inverse.dtype

    def one_chunk(d_state: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        reads, keys, decay, d_start, d_written = chunk
        d_end = d_state.astype(dtype)
        d_written = (d_written + nn(keys, d_end)).astype(dtype)
        return decay[..., None] * d_state + d_start - tn(reads, d_written), (d_end, d_written)

    reads = rounded(nn, inverse, chunks.reads)  # The same as the forward pass's, which XLA reuses.
    from_output = (rounded(tn, x, d_output) for x in (chunks.queries, chunks.scores))
    steps = reads, chunks.keys, chunks.decays, *from_output
    d_ends, d_written = jax.lax.scan(one_chunk, _empty_state(chunks.keys, d_output), steps, reverse=True)[1]
    return d_ends, rounded(tn, inverse, d_written), (d_ends.astype(jnp.float32) * states).sum(-1)


def _empty_state(keys: Array, values: Array) -> Array:
    return jnp.zeros((*keys.shape[1:3], keys.shape[-1], values.shape[-1]), jnp.float32)


def levels(size: int) -> np.ndarray:
    """Returns masks [level, i, j] that partition the strict lower triangle, for blocks of 2, 4, 8, ... tokens.

    A mask is true where token i is in the second half of a block, and token j is in the first half of that block.
    """
    i, j = np.indices((size, size))
    return (i > j) & ((i ^ j) >> np.arange(size.bit_length() - 1)[:, None, None] == 1)


def _inverse(lower: Array) -> Array:
    """Returns the inverse of I + `lower`, a strictly lower triangular matrix, from the inverses of its two halves."""
    size = lower.shape[-1]
    if size > SMALL_BLOCK:
        half = size // 2
        first, second = _inverse(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
        corner = -exact_matmul(second, exact_matmul(lower[..., half:, :half], first))
        return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])
    corners = [-pairs * lower for pairs in levels(size).astype(np.float32)]  # All of a level's blocks in one matrix.
    inverse = jnp.eye(size) + (corners[0] if corners else jnp.zeros_like(lower))
    for corner in corners[1:]:
        inverse += exact_matmul(inverse, exact_matmul(corner, inverse))
    return inverse
