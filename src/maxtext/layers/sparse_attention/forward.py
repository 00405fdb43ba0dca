"""Sparse attention's forward pass: the indexer's operands, its choice, attention over that choice, and its loss."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.attention import attend as attend_densely
from maxtext.kernels.indexer import Indexer, choose, dense_loss, sparse_loss
from maxtext.kernels.query_blocks import Visible, dividing
from maxtext.kernels.sparse_attention import Attended, sparse_attention
from maxtext.layers import ops
from maxtext.layers.attention.forward import (
    Latents,
    Projected,
    expanded,
    gate_logits,
    latents,
    output,
    positioned,
    sink_logits,
)
from maxtext.layers.part import Output
from maxtext.layers.sparse_attention.spec import CHOSEN, SHARED_OPERANDS, SparseAttention
from maxtext.layers.statistics import Loss
from maxtext.models.context import Context
from maxtext.models.linear import project_together
from maxtext.models.norm import unit_rms
from maxtext.specs.sparse import gathers_entries

KEY_NORM_EPSILON = 1e-6


def forward(part: SparseAttention, weights: Any, x: Array, context: Context) -> Output:
    model, layer, target = part.model, part.sparse, context.target
    loss = model.indexer_loss if context.training else None
    narrow, visible = latents(model, weights, x, context), _visible(context)
    sinks = sink_logits(model, weights)

    shared = dict(context.shared)
    if layer.has_indexer:
        indexer = _indexer(part, weights.indexer, x, narrow.narrow_query, context)
        shared |= zip(SHARED_OPERANDS, indexer, strict=True) if loss else ()
    elif loss:
        indexer = Indexer(*(shared[name] for name in SHARED_OPERANDS))

    if context.cache is None and (x.shape[1] <= layer.top_k or (loss and not loss.sparse)):
        query, key, value = _heads(part, weights, narrow, context)
        mixed = attend_densely(query, key, value, context.segments, None, None, target, sinks)
        divergence = dense_loss(indexer, visible, query, key, target, sinks=sinks, causal=True) if loss else None
    else:
        if layer.has_indexer:
            shared[CHOSEN] = choose(indexer, visible, layer.top_k, target, causal=context.cache is None)
        chosen = shared[CHOSEN]
        if context.cache is not None or gathers_entries(x.shape[1], layer.top_k, target.tuning.platform):
            mixed, probabilities = _attend_to_latents(part, weights, narrow, chosen, sinks, context)
        else:
            mixed, probabilities = sparse_attention(
                *_heads(part, weights, narrow, context), chosen, target, sinks, causal=True
            )
        assert probabilities is not None
        divergence = sparse_loss(indexer, chosen, probabilities, target, causal=True) if loss else None

    value = output(weights, mixed, gate_logits(model, weights, x, context), context)
    losses = {}
    if loss and divergence is not None:
        losses["indexer_loss"] = Loss(divergence * jnp.array(part.loss_shares)[context.number], loss.weight)
    return Output(value, losses, shared={name: shared[name] for name in part.shares()})


def _visible(context: Context) -> Visible:
    """Lets each query see its own document up to itself. In generation, an entry's number is its position."""
    shape, segments = context.tokens.shape, context.segments
    places = jnp.broadcast_to(jnp.arange(shape[1]) if context.cache is None else context.positions, shape)
    first = jnp.zeros_like(places)
    if segments is not None and context.cache is None:
        first = jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), places, 0), axis=1)
    return Visible(first[..., None], places[..., None] + 1)


def _indexer(part: SparseAttention, weights: Any, x: Array, narrow_query: Array, context: Context) -> Indexer:
    """Returns the indexer's operands. Its inputs are detached, so its loss reaches no other weight."""
    layer = part.sparse
    x, narrow_query = jax.lax.stop_gradient((x, narrow_query))
    query = weights.query(narrow_query, context).reshape(*x.shape[:2], layer.indexer_heads, layer.indexer_dim)
    key, head_weights = (
        each.astype(jnp.float32) for each in project_together(x, context, weights.key, weights.weights)
    )
    key = unit_rms(key - key.mean(-1, keepdims=True), KEY_NORM_EPSILON) * weights.key_gain[...] + weights.key_bias[...]
    if layer.rope:
        rotate = context.rotations[layer.rope]
        query, key = rotate(query, layer.indexer_neighbours), rotate(key[:, :, None], layer.indexer_neighbours)[:, :, 0]
    key = key if context.cache is None else ops.appended("indexer_keys", key, context)
    scale = (layer.indexer_heads * layer.indexer_dim) ** -0.5
    return Indexer(query.astype(x.dtype), key.astype(x.dtype), scale * head_weights)


def _heads(part: SparseAttention, weights: Any, narrow: Latents, context: Context) -> tuple[Array, Array, Array]:
    """Returns the queries, keys and values of each head, as dense attention has them."""
    projected = expanded(part.model, weights, narrow, context)
    return *positioned(part.model, weights, context, part.sparse, projected), projected.value


def _attend_to_latents(
    part: SparseAttention, weights: Any, narrow: Latents, chosen: Array, sinks: Array | None, context: Context
) -> Attended:
    """Attends in the multi-query form of latent attention, so that a query gathers one vector for all of its heads.

    The keys' half of key_value_up is applied to the queries, and the values' half to the heads' results.
    """
    model, rules, kernel = part.model, context.target.rules, weights.key_value_up.kernel
    rank, plain_dim = part.latent.key_value_rank, model.head_dim - part.latent.rope_dim
    wide = dividing(rules, rules.wide, narrow.query.shape)

    def by_head(equation: str, x: Array, columns: slice) -> Array:
        def multiply(x: Array, matrix: Array) -> Array:
            return jnp.einsum(equation, x, matrix.reshape(rank, x.shape[2], -1)[..., columns])

        return rules.with_weights(multiply, [wide], wide, [(kernel[...], kernel.logical_axes)], x.dtype)(x)

    plain, turned = jnp.split(narrow.query, [plain_dim], axis=-1)
    query = jnp.concatenate([by_head("bthd,rhd->bthr", plain, slice(plain_dim)), turned], axis=-1)
    latent = narrow.key_value[:, :, None]
    query, key = positioned(
        model, weights, context, part.sparse, Projected(query, latent, latent, None, narrow.rope_key)
    )
    key = key if context.cache is None else ops.appended("latents", key, context)
    attended = sparse_attention(query, key, rank, chosen, context.target, sinks)
    return attended._replace(output=by_head("bthr,rhd->bthd", attended.output, slice(plain_dim, None)))
