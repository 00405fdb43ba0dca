"""The delta rule's recurrence over chunks as one Mosaic GPU kernel in each direction, for Hopper and Blackwell.

The value channels of a head do not mix, so each thread block takes MOSAIC_TILE of them through all chunks of a
sequence, with its part of the float32 state in registers. No two blocks write to one place, so every run gives the same
bits. Arrays are [chunk, batch, head, token, dim], and states are [chunk, batch, head, key, value].
`delta_chunks.py` has the maths.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maxtext.kernels.delta_chunks import Chunks
from maxtext.layers.delta_rule.kernels import MOSAIC_TILE

WIDEST_PREFETCHED_KEY = 128  # With wider keys, shared memory holds only one chunk.


def forward(chunks: Chunks, inverse: Array) -> tuple[Array, Array, Array]:
    """Returns the output, the state at each chunk's start, and the value that each token writes to the state."""

    def delta_rule_forward(*refs: Any) -> Array:
        queries, scores, reads, keys, inverse, decays, values, output, start, written, state = refs
        _store(start, state)
        _store(written, values[...].astype(jnp.float32) - _matmul(reads, start))  # Only until the next line.
        _store(written, _matmul(inverse, written))
        output[...] = (_matmul(queries, start) + _matmul(scores, written)).astype(output.dtype)
        return _decayed(state, decays) + _matmul(keys.T, written)

    values = _like(chunks.values)
    states = jax.ShapeDtypeStruct((*values.shape[:3], chunks.keys.shape[-1], values.shape[-1]), values.dtype)
    return _over_chunks(delta_rule_forward, chunks, inverse, [chunks.values], (values, states, values))


def backward(chunks: Chunks, inverse: Array, states: Array, d_output: Array) -> tuple[Array, Array, Array]:
    """Returns the gradients of the state at each chunk's end, of the values, and of each key channel's decay."""

    def delta_rule_backward(*refs: Any) -> Array:
        queries, scores, reads, keys, inverse, decays, start, d_output, d_end, d_values, d_decays, d_state = refs
        _store(d_end, d_state)
        _store(d_values, _matmul(scores.T, d_output) + _matmul(keys, d_end))  # Only until the next line.
        _store(d_values, _matmul(inverse.T, d_values))
        d_decays[...] = (d_state * start[...].astype(jnp.float32)).sum(1)
        return _decayed(d_state, decays) + _matmul(queries.T, d_output) - _matmul(reads.T, d_values)

    *batch, key_dim, value_dim = states.shape
    per_tile = jax.ShapeDtypeStruct((*batch, value_dim // MOSAIC_TILE * key_dim), jnp.float32)
    results = _like(states), _like(d_output), per_tile
    d_ends, d_values, d_decays = _over_chunks(delta_rule_backward, chunks, inverse, [states, d_output], results, True)
    return d_ends, d_values, d_decays.reshape(*batch, -1, key_dim).sum(-2)


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _over_chunks(
    step: Callable[..., Array],
    chunks: Chunks,
    inverse: Array,
    tiled: Sequence[Array],
    results: tuple[jax.ShapeDtypeStruct, ...],
    reverse: bool = False,
) -> Any:
    """Launches a kernel that calls `step` on each chunk in turn, and returns the arrays that `results` describes.

    `step` gets one chunk's operands and results in shared memory, and the state. It returns the next state. A head's
    thread blocks each read all of its queries and keys, and split the last dimension of `tiled` and `results`.
    """
    count, batch, heads, _, key_dim = chunks.keys.shape
    tiles, axes = tiled[0].shape[-1] // MOSAIC_TILE, ("delta_row", "delta_head", "delta_tile")
    decays = jnp.broadcast_to(chunks.decays, (count, batch, heads, key_dim))
    whole = chunks.queries, chunks.scores, chunks.reads, chunks.keys, inverse, decays

    def body(*refs: Any) -> None:
        sequence, head, tile = map(lax.axis_index, axes)

        def block(x: Array | jax.ShapeDtypeStruct, part: Array | int = 0, parts: int = 1) -> plgpu.BlockSpec:
            def index_map(step_index: Array) -> tuple[Array | int, ...]:
                chunk = count - 1 - step_index if reverse else step_index
                return chunk, sequence, head, *[0] * (x.ndim - 4), part

            return plgpu.BlockSpec((None, None, None, *x.shape[3:-1], x.shape[-1] // parts), index_map)

        plgpu.emit_pipeline(
            lambda _, *refs: step(*refs),
            grid=(count,),
            in_specs=[*map(block, whole), *(block(x, tile, tiles) for x in tiled)],
            out_specs=[block(x, tile, tiles) for x in results],
            max_concurrent_steps=2 if key_dim <= WIDEST_PREFETCHED_KEY else 1,
            init_carry=jnp.zeros((key_dim, MOSAIC_TILE), jnp.float32),
        )(*refs)

    return plgpu.kernel(
        body,
        out_type=results,
        grid=(batch, heads, tiles),
        grid_names=axes,
        kernel_name=step.__name__,
        # No sum crosses warps, and two chunks of the backward pass leave no room for the default.
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
    )(*whole, *tiled)


def _store(ref: Any, x: Array) -> None:
    """Rounds x into shared memory, where the tensor cores can then read it."""
    ref[...] = x.astype(ref.dtype)
    plgpu.commit_smem()


def _decayed(state: Array, decays: Any) -> Array:
    return state * lax.broadcast_in_dim(decays[...], state.shape, (0,))


def _matmul(a: Any, b: Any) -> Array:
    """Multiplies two blocks in shared memory into float32. It has finished reading them when it returns."""
    shape = a.shape[0], b.shape[1]
    if not _has_wgmma():
        return plgpu.mma(jnp.zeros(shape, jnp.float32), a[...], b[...])

    def accumulated(total: Any) -> Array:
        plgpu.wgmma(total, a, b)
        return total[...]

    return pl.run_scoped(accumulated, plgpu.ACC(shape, jnp.float32))


def _has_wgmma() -> bool:
    """Returns whether the GPU is a Hopper, the only one with wgmma. Without a GPU, Mosaic also builds for Hopper."""
    return getattr(jax.extend.backend.get_default_device(), "compute_capability", "9.0").startswith("9.")
