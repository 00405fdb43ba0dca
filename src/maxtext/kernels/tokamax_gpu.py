"""Tokamax's attention kernels for NVIDIA GPUs, imported by names that spare us jax-triton.

Tiles are fixed here, or follow from the shapes. Nothing is timed to choose them, so a restart gives the same bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import tokamax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from tokamax._src import gpu_utils
from tokamax._src.ops.attention import pallas_mosaic_gpu as flash
from tokamax._src.ops.attention import pallas_mosaic_gpu_vjp_common as flash_backward

from maxtext.specs.remat import ROUTES

WHOLE_BACKWARD_UP_TO = 8192  # For longer sequences the backward pass goes block by block, and skips the masked ones.
BLOCK = 2048  # Large enough for one block's tiles to occupy all of a GPU.
untuned = partial(tokamax.config.ignore_autotuning_cache, True)


def attention(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    cap: float | None,
    positions: Array | None = None,
    sinks: Array | None = None,
    return_max_logits: bool = False,
) -> Array:
    """Computes causal attention with Tokamax's flash kernel. `attention.py` describes the arguments.

    `positions` [query] holds each query's position, if the queries are not the whole sequence in order. The mask is a
    range of keys for each query, so nothing has the size length x length. With `return_max_logits`, the result is each
    query's largest logit, as [batch, token, head, 1].
    """
    length = key.shape[1]
    query_positions = jnp.arange(length) if positions is None else positions
    starts = None
    if segments is not None:
        segment_starts = jnp.where(segments != jnp.roll(segments, 1, 1), jnp.arange(length), 0)
        starts = lax.cummax(segment_starts, 1)[:, query_positions]
    if window:
        starts = jnp.maximum(query_positions[None] + 1 - window, 0 if starts is None else starts)
    starts = jax.tree.map(partial(checkpoint_name, name=ROUTES), starts)  # All layers share them.
    operands = query, key, value, starts, None if positions is None else positions[None] + 1, sinks, cap
    if not return_max_logits:
        return _attention(*operands)
    _, residuals = _forward(*operands)
    max_logit, _ = residuals[-1]
    return max_logit.mT[..., None]


def flash_attention(head_dim: int) -> Any:
    """Returns the library's attention operation, whose backward pass is its `vjp`."""
    kernel = flash.PallasMosaicGpuFlashAttention()
    if head_dim < 256 or not gpu_utils.is_sm90():
        return kernel
    # Its default for such heads cannot load one tile while it multiplies another.
    tiles = dict.fromkeys(("block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), 64)
    return kernel.replace(vjp=kernel.vjp.replace(config=flash_backward.Config(**tiles, num_stages=2, compute_wgs=1)))


def _options(starts: Array | None, ends: Array | None, cap: float | None) -> dict[str, Any]:
    """Returns the kernel's options, under which query i attends to the keys from starts[i] to before ends[i].

    Both are [batch or 1, query]. Without `ends`, the mask is causal.
    """
    k_start, k_end = (None if bounds is None else bounds[:, None] for bounds in (starts, ends))
    mask = flash.Mask(k_start=k_start, k_end=k_end, is_causal=ends is None)
    return {"mask": mask, "logits_scale": 1.0, "logits_soft_cap": cap}


def _forward(
    query: Array,
    key: Array,
    value: Array,
    starts: Array | None,
    ends: Array | None,
    sinks: Array | None,
    cap: float | None,
) -> tuple[Array, Any]:
    with untuned():
        results = flash_attention(key.shape[-1])(
            query, key, value, **_options(starts, ends, cap), return_residuals=True
        )
    results = results if sinks is None else _with_sinks(results[0], results[1], sinks)
    # With the softmax's statistics under the same name, a policy that keeps the output never runs this again.
    output, statistics = jax.tree.map(partial(checkpoint_name, name="context"), results)
    return output, (query, key, value, starts, ends, sinks, output, statistics)


def _with_sinks(output: Array, statistics: tuple[Array, Array], sinks: Array) -> tuple[Array, tuple[Array, Array]]:
    """Adds attention sinks to an output and its statistics, after which the library's backward pass is still right.

    The statistics are each query's max logit and its softmax sum, as [batch, head, token].
    """
    max_logit = jnp.maximum(statistics[0], sinks[:, None])
    keys_sum = statistics[1] * jnp.exp(statistics[0] - max_logit)
    total = keys_sum + jnp.exp(sinks[:, None] - max_logit)
    return (output * (keys_sum / total).mT[..., None]).astype(output.dtype), (max_logit, total)


class Queries(NamedTuple):
    """The backward pass's per-query arrays. Tokens are their second dimension, and the last of the statistics."""

    query: Array
    output: Array
    d_output: Array
    starts: Any
    ends: Any
    statistics: Any  # The softmax's, over all of the sequence's keys.

    def map(self, function: Callable[[Array, int], Array]) -> "Queries":
        """Applies `function(array, token dimension)` to every array."""
        fields: list[Any] = [*(function(x, 1) for x in self[:-1]), tuple(function(x, 2) for x in self.statistics)]
        return Queries(*fields)


def _backward(cap: float | None, residuals: Any, d_output: Array) -> tuple[Any, ...]:
    query, key, value, starts, ends, sinks, output, statistics = residuals
    in_blocks = key.shape[1] > WHOLE_BACKWARD_UP_TO and (starts is not None or ends is not None)
    queries = Queries(query, output, d_output, starts, ends, statistics)
    d_sinks = None
    if sinks is not None:
        delta = (output.astype(jnp.float32) * d_output).sum(-1).mT
        d_sinks = -(jnp.exp(sinks[:, None] - statistics[0]) / statistics[1] * delta).sum((0, 2))
    gradients = _gradients_by_block if in_blocks else _gradients
    return *gradients(queries, key, value, cap), None, None, d_sinks


def _gradients(queries: Queries, key: Array, value: Array, cap: float | None) -> tuple[Array, Array, Array]:
    """Returns what these keys contribute to the gradients of the queries, the keys and the values."""
    kernel, operands = flash_attention(key.shape[-1]), (queries.query, key, value)
    options = kernel.bind(*operands, **_options(queries.starts, queries.ends, cap)).kwargs
    with untuned():
        gradients = kernel.vjp(queries.statistics, queries.output, queries.d_output, *operands, **options)
    return gradients["q"], gradients["k"], gradients["v"]


def _gradients_by_block(queries: Queries, key: Array, value: Array, cap: float | None) -> tuple[Array, Array, Array]:
    """Sums `_gradients` over the blocks that are not wholly masked. The library skips only what causality masks."""
    count, length = queries.query.shape[1], key.shape[1]

    def padded(x: Array, axis: int = 1, mode: str = "edge") -> Array:
        padding = -x.shape[axis] % BLOCK
        return jnp.pad(x, [(0, padding if dim == axis else 0) for dim in range(x.ndim)], mode) if padding else x

    def block(index: Array, x: Array, axis: int = 1) -> Array:
        return lax.dynamic_slice_in_dim(x, index * BLOCK, BLOCK, axis)

    def add_to_block(index: Array, whole: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, block(index, whole) + part.astype(whole.dtype), index * BLOCK, 1)

    queries = queries._replace(
        d_output=padded(queries.d_output, mode="constant"),  # So the queries that pad a block add nothing.
        starts=jnp.zeros((1, count), jnp.int32) if queries.starts is None else queries.starts,
        ends=jnp.arange(1, count + 1)[None] if queries.ends is None else queries.ends,
    ).map(padded)
    key, value = padded(key), padded(value)

    def block_of_queries(i: Array, totals: tuple[Array, ...]) -> tuple[Array, ...]:
        query_block = queries.map(partial(block, i))

        def block_of_keys(j: Array, totals: tuple[Array, ...]) -> tuple[Array, ...]:
            starts, ends = (jnp.clip(bounds - j * BLOCK, 0, BLOCK) for bounds in (query_block.starts, query_block.ends))
            parts = _gradients(query_block._replace(starts=starts, ends=ends), block(j, key), block(j, value), cap)
            return totals[0] + parts[0], add_to_block(j, totals[1], parts[1]), add_to_block(j, totals[2], parts[2])

        first, last = query_block.starts.min() // BLOCK, -(-query_block.ends.max() // BLOCK)
        d_query, d_key, d_value = lax.fori_loop(
            first, last, block_of_keys, (jnp.zeros(query_block.query.shape), *totals[1:])
        )
        return add_to_block(i, totals[0], d_query), d_key, d_value

    zeros = jnp.zeros_like(queries.query), jnp.zeros(key.shape), jnp.zeros(value.shape)
    d_query, d_key, d_value = lax.fori_loop(0, queries.query.shape[1] // BLOCK, block_of_queries, zeros)
    return d_query[:, :count], d_key[:, :length].astype(key.dtype), d_value[:, :length].astype(value.dtype)


_attention = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(6,))
_attention.defvjp(_forward, _backward)
