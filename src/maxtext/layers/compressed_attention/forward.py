"""Compressed attention's forward pass: queries, the window, the entries and the grouped output projection."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.indexer import Indexer, choose, dense_loss, sparse_loss
from maxtext.kernels.query_blocks import Visible, dividing
from maxtext.kernels.window_and_entries import attend
from maxtext.layers import ops
from maxtext.layers.attention.forward import sink_logits
from maxtext.layers.attention.rope import Rotation
from maxtext.layers.compressed_attention.compression import compress, rotate_end, visible_entries
from maxtext.layers.compressed_attention.keys import SPARSE, CompressedSpec, IndexerSpec
from maxtext.layers.compressed_attention.spec import CompressedAttention
from maxtext.layers.part import Output
from maxtext.layers.statistics import Loss
from maxtext.models.context import Context
from maxtext.models.linear import project_together
from maxtext.models.norm import unit_rms


def forward(part: CompressedAttention, weights: Any, x: Array, context: Context) -> Output:
    model, layer, target = part.model, part.layer, context.target
    rotation = context.rotations[layer.rope]
    narrow_query, key = project_together(x, context, weights.query_down, weights.key_value)
    narrow_query = weights.query_rank_norm(narrow_query)
    query = weights.query_up(narrow_query, context).reshape(*x.shape[:2], model.query_heads, model.head_dim)
    query = rotate_end((unit_rms(query, model.norm_epsilon) * layer.scale).astype(x.dtype), rotation)
    key = rotate_end(weights.key_value_norm(key)[:, :, None], rotation)[:, :, 0]
    sinks = sink_logits(model, weights)

    entries = compress(layer, weights.compressor, x, context, "compressor") if layer.ratio else None
    seen: Any = visible_entries(layer.ratio, context) if layer.ratio else None
    loss = model.indexer_loss if layer.indexer and context.training else None
    if layer.indexer:
        indexer = _indexer(layer, layer.indexer, weights.indexer, x, narrow_query, context)
        if not loss or loss.sparse:
            seen = choose(indexer, seen, min(layer.indexer.top_k, indexer.key.shape[1]), target)

    positions = jnp.broadcast_to(context.positions, x.shape[:2])
    mixed, probabilities = attend(query, _with_earlier(key, layer, context), positions, entries, seen, sinks, target)
    # The values have had RoPE as keys. The opposite rotation leaves only their distance from the query.
    mixed = rotate_end(mixed, Rotation(rotation.cos, -rotation.sin))
    value = weights.out(_narrow_groups(mixed, weights.out_groups_kernel, layer.out_groups, context), context)
    if not loss:
        return Output(value)

    assert entries is not None
    if probabilities is None:
        divergence = _warm_up_loss(layer, indexer, seen, query, key, entries, sinks, context)
    else:
        divergence = sparse_loss(indexer, seen, probabilities, target)
    return Output(value, losses={"indexer_loss": Loss(divergence / len(model.owners[SPARSE]), loss.weight)})


def _with_earlier(key: Array, layer: CompressedSpec, context: Context) -> Array:
    """Returns the keys [sequence, token, dim] after those of the tokens that the first one's window covers."""
    if context.cache is not None:
        return ops.after_cached("window", key, context)
    rules = context.target.rules
    return jnp.pad(rules.place(key, rules.batch), [(0, 0), (min(layer.window, key.shape[1]) - 1, 0), (0, 0)])


def _indexer(
    layer: CompressedSpec, sizes: IndexerSpec, weights: Any, x: Array, narrow_query: Array, context: Context
) -> Indexer:
    """Returns the indexer's operands. Its inputs are detached, so its loss reaches no other weight."""
    x, narrow_query = jax.lax.stop_gradient((x, narrow_query))
    query = weights.query(narrow_query, context).reshape(*x.shape[:2], sizes.heads, sizes.dim)
    return Indexer(
        rotate_end(query, context.rotations[layer.rope]),
        compress(layer, weights.compressor, x, context, "indexer"),
        weights.head_weights(x, context).astype(jnp.float32) * (sizes.heads * sizes.dim) ** -0.5,
    )


def _warm_up_loss(
    layer: CompressedSpec,
    indexer: Indexer,
    visible: Visible,
    query: Array,
    key: Array,
    entries: Array,
    sinks: Array | None,
    context: Context,
) -> Array:
    """Returns the indexer's loss over all visible entries. The window's tokens count in attention's softmax only."""
    (sequences, length), count = key.shape[:2], entries.shape[1]
    end = jnp.broadcast_to(jnp.arange(length) + 1, (sequences, length))
    window = Visible((end - jnp.minimum(context.positions + 1, layer.window))[..., None], end[..., None])
    attended = jax.tree.map(lambda first, second: jnp.concatenate([first, length + second], axis=2), window, visible)
    members = jnp.broadcast_to(length + jnp.arange(count)[:, None], (sequences, count, 1))
    keys = jnp.concatenate([key, entries], axis=1)[:, :, None]
    return dense_loss(indexer, visible, query, keys, context.target, attended, members, sinks)


def _narrow_groups(mixed: Array, kernel: Any, groups: int, context: Context) -> Array:
    """Multiplies each group of heads by its own matrix, and returns [sequence, token, group * rank]."""
    rules, mixed = context.target.rules, jax.lax.collapse(mixed, 2)

    def multiply(x: Array, matrices: Array) -> Array:
        x = x.reshape(*x.shape[:2], -1, len(matrices))
        return jax.lax.collapse(jnp.einsum("btgi,igr->btgr", x, matrices.reshape(len(matrices), x.shape[2], -1)), 2)

    if groups % rules.size(rules.tensor):  # A group then spans devices, so they split the tokens instead.
        return rules.place_stream(multiply(rules.place_stream(mixed), rules.gather(kernel[...], mixed.dtype)))
    wide = dividing(rules, rules.wide, mixed.shape)
    return rules.with_weights(multiply, [wide], wide, [(kernel[...], kernel.logical_axes)], mixed.dtype)(mixed)
