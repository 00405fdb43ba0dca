"""Compresses blocks of tokens into entries. A document's blocks count from its own start, and only whole ones count."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.query_blocks import Visible
from maxtext.layers import ops
from maxtext.layers.attention.keys import RopeSpec
from maxtext.layers.attention.rope import Rotation, rotation
from maxtext.layers.compressed_attention.keys import CompressedSpec
from maxtext.models.context import Context
from maxtext.models.linear import project_together


class Blocks(NamedTuple):
    rows: Array  # [sequence, block, token of the block, width]
    positions: Array  # [sequence or 1, block]: that of each block's first token in its document.


def compress(layer: CompressedSpec, weights: Any, x: Array, context: Context, name: str) -> Array:
    """Returns the entries [sequence, entry, dim] of x, after their norm and RoPE.

    In generation, it adds the new entries to the cache's `NAME_entries` and returns all of those.
    """
    rules = context.target.rules
    projected = jnp.concatenate(project_together(x, context, weights.key_value, weights.gate), axis=2)
    projected = rules.place(projected, rules.batch)  # A block can span the tokens of two devices.
    if context.cache is None:
        return _entries(layer, weights, _blocks(projected, layer.ratio, context))

    blocks = _cached_blocks(projected, layer.ratio, context, f"{name}_tail")
    # The first block only overlaps the second. Later tokens replace the entry of a block that is not yet whole.
    entries, numbers = _entries(layer, weights, blocks)[:, 1:], blocks.positions[:, 1:] // layer.ratio
    held = context.cache[f"{name}_entries"]
    held = held.at[jnp.arange(len(x))[:, None], numbers].set(entries.astype(held.dtype), mode="drop")
    context.cache[f"{name}_entries"] = held
    return held


def visible_entries(ratio: int, context: Context) -> Visible:
    """Returns the range of entries that each token sees: the whole blocks of its document, up to the token itself."""
    count = jnp.broadcast_to((context.positions + 1) // ratio, context.tokens.shape)
    end = count if context.segments is None else _ends_block(context.positions, ratio).cumsum(1)
    return Visible((end - count)[..., None], jnp.broadcast_to(end, count.shape)[..., None])


def rotate_end(x: Array, by: Rotation) -> Array:
    """Applies RoPE to pairs of neighbours at the end of x [sequence, token, head, dim], which keep their places."""
    plain, turned = jnp.split(x, [x.shape[3] - 2 * by.cos.shape[3]], axis=3)
    first, second = jnp.unstack(turned.astype(jnp.float32).reshape(*x.shape[:3], -1, 2), axis=4)
    pairs = jnp.stack([first * by.cos - second * by.sin, second * by.cos + first * by.sin], axis=4)
    return jnp.concatenate([plain, pairs.astype(x.dtype).reshape(turned.shape)], axis=3)


def _entries(layer: CompressedSpec, weights: Any, blocks: Blocks) -> Array:
    """Averages each block, with a softmax over its tokens for each channel."""
    values, logits = jnp.split(blocks.rows, 2, axis=3)
    logits = logits.astype(jnp.float32) + weights.position_bias[...]
    if layer.indexer:
        starts_document = (blocks.positions == 0)[..., None, None]
        values, logits = _overlapped(values, starts_document, 0), _overlapped(logits, starts_document, -jnp.inf)
    entries = weights.norm((values * jax.nn.softmax(logits, axis=2)).sum(2)).astype(values.dtype)
    return rotate_end(entries[:, :, None], _rotation(layer.rope, blocks.positions))[:, :, 0]


def _rotation(rope: RopeSpec, positions: Array) -> Rotation:
    assert rope.dim
    return rotation(rope, rope.dim, positions)


def _overlapped(x: Array, starts_document: Array, absent: float) -> Array:
    """Gives each block the first half of the channels of the block before it, and the second half of its own."""
    for_next, own = jnp.split(x, 2, axis=3)
    return jnp.concatenate([jnp.where(starts_document, absent, jnp.roll(for_next, 1, axis=1)), own], axis=2)


def _ends_block(positions: Array, ratio: int) -> Array:
    return (positions + 1) % ratio == 0


def _blocks(x: Array, ratio: int, context: Context) -> Blocks:
    """Returns the whole blocks of x [sequence, token, width] in order, followed by unused ones of zeros."""
    sequences, length = x.shape[:2]
    count = max(length // ratio, 1)
    if context.segments is None:
        x = jnp.pad(x, [(0, 0), (0, max(ratio - length, 0)), (0, 0)])[:, : count * ratio]
        return Blocks(x.reshape(sequences, count, ratio, -1), ratio * jnp.arange(count)[None])

    def of_sequence(x: Array, positions: Array) -> tuple[Array, Array]:
        numbers = jnp.arange(count)
        last = jnp.searchsorted(_ends_block(positions, ratio).cumsum(), numbers + 1, method="scan_unrolled")
        first = jnp.where(last < length, last + 1 - ratio, length + ratio * numbers)
        rows = x.at[first[:, None] + jnp.arange(ratio)].get(mode="fill", fill_value=0, unique_indices=True)
        return rows, positions.at[first].get(mode="fill", fill_value=0)

    positions = jnp.broadcast_to(context.positions, (sequences, length))
    return Blocks(*context.target.rules.per_device(jax.vmap(of_sequence))(x, positions))


def _cached_blocks(x: Array, ratio: int, context: Context, name: str) -> Blocks:
    """Returns the blocks that the new tokens x can complete, after the block before them."""
    joined = ops.after_cached(name, x, context)
    start = context.positions[:, :1]
    positions = ratio * (start // ratio + jnp.arange(-1, -(-x.shape[1] // ratio)))
    places = (positions - start + joined.shape[1] - x.shape[1])[..., None] + jnp.arange(ratio)
    return Blocks(joined.at[jnp.arange(len(x))[:, None, None], places].get(mode="clip"), positions)
