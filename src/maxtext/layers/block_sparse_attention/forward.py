"""The forward pass of attention on chosen blocks: the indexer, attention over its choice, and its loss."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.attention import attend as attend_densely
from maxtext.kernels.indexer import Indexer, choose, dense_loss, sparse_loss
from maxtext.kernels.sparse_attention import sparse_attention
from maxtext.layers import ops
from maxtext.layers.attention.forward import output, positioned, sink_logits
from maxtext.layers.attention.rope import rotation
from maxtext.layers.block_sparse_attention.blocks import Blocks, of_cache, of_sequences
from maxtext.layers.block_sparse_attention.spec import BlockSparseAttention
from maxtext.layers.part import Output
from maxtext.layers.statistics import Loss
from maxtext.models.context import Context
from maxtext.models.linear import project_together


def forward(part: BlockSparseAttention, weights: Any, x: Array, context: Context) -> Output:
    model, layer, target = part.sized, part.sparse, context.target
    loss = model.indexer_loss if context.training else None
    projected = part.project(weights, x, context)
    (query, key), value = positioned(model, weights, context, layer, projected), projected.value
    sinks = sink_logits(model, weights)

    positions = jnp.broadcast_to(context.positions, x.shape[:2])
    if context.cache is None:
        blocks = of_sequences(positions, layer.block_size)
    else:
        key, value = ops.appended("keys", key, context), ops.appended("values", value, context)
        blocks = of_cache(positions, layer.block_size, key.shape[1])
    indexer = _indexer(part, weights.indexer, x, blocks, context)

    if context.cache is None and (x.shape[1] <= layer.most_seen or (loss and not loss.sparse)):
        mixed = attend_densely(query, key, value, context.segments, None, None, target, sinks)
        divergence = partial(
            dense_loss, indexer, blocks.visible, query, key, target, blocks.causal, blocks.members, sinks
        )
    else:
        chosen = choose(indexer, blocks.visible, min(layer.top_k, blocks.members.shape[1]), target)
        mixed, probabilities = sparse_attention(query, key, value, blocks.tokens_of(chosen), target, sinks)
        assert probabilities is not None
        of_blocks = probabilities[..., : chosen.shape[2] * layer.block_size].reshape(*chosen.shape, -1).sum(3)
        divergence = partial(sparse_loss, indexer, chosen, of_blocks, target)

    layers = len(model.owners[part.name])
    losses = {"indexer_loss": Loss(divergence() / layers, loss.weight)} if loss else {}
    return Output(output(weights, mixed, projected.gate, context), losses)


def _indexer(part: BlockSparseAttention, weights: Any, x: Array, blocks: Blocks, context: Context) -> Indexer:
    """Returns the indexer's operands. Its input is detached, so its loss reaches no other weight.

    A block's key is the mean of its tokens' keys, normalized, and rotated to the position of its first token.
    """
    layer = part.sparse
    query, key = project_together(jax.lax.stop_gradient(x), context, weights.query, weights.key)
    query = weights.query_norm(query.reshape(*x.shape[:2], layer.indexer_heads, layer.indexer_dim))
    key = key if context.cache is None else ops.appended("indexer_keys", key, context)
    key = weights.key_norm(jax.vmap(lambda rows, members: rows[members])(key, blocks.members).mean(2))
    if rope := layer.rope:
        query = context.rotations[rope](query, rope.neighbours)
        to_blocks = rotation(rope, rope.dim or part.model.head_dim, blocks.block_positions)
        key = to_blocks(key[:, :, None], rope.neighbours)[:, :, 0]
    scales = jnp.full(query.shape[:3], layer.indexer_dim**-0.5, jnp.float32)
    return Indexer(query.astype(x.dtype), key.astype(x.dtype), scales)
