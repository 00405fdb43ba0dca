"""Attention's forward pass: the projections into heads, and everything from those heads to the output."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.attention import attend as attention_kernel
from maxtext.kernels.attention import largest_scores, masked
from maxtext.layers import ops
from maxtext.layers.attention.branches import in_reach
from maxtext.layers.attention.keys import AttentionSpec, RopeSpec
from maxtext.layers.attention.qk_clip import MaxLogits
from maxtext.layers.attention.spec import Attention
from maxtext.layers.part import Output
from maxtext.layers.statistics import Statistic
from maxtext.models.context import Context
from maxtext.models.linear import project_together
from maxtext.models.norm import RMSNorm, unit_rms
from maxtext.specs.model import LayerSpec, ModelSpec


class Projected(NamedTuple):
    """Attention's operands before RoPE, as [sequence, token, head, dim]."""

    query: Array
    key: Array
    value: Array
    gate: Array | None = None  # [sequence, token, head * dim]: the logits of the output gate.
    rope_key: Array | None = None  # In latent attention, the end of the key, which has one head and takes RoPE.


class Latents(NamedTuple):
    """Latent attention's operands before RoPE, and before keys and values are projected into heads."""

    narrow_query: Array  # [sequence, token, rank]: the input of the queries' last projection.
    query: Array  # [sequence, token, head, dim]
    key_value: Array  # [sequence, token, rank], after its norm.
    rope_key: Array  # [sequence, token, 1, dim]


def project(part: Attention, weights: Any, x: Array, context: Context) -> Projected:
    """Projects x into heads, and applies their norms and clipping."""
    model, options = part.sized, part.model.attention_options
    if model.latent:
        projected = expanded(model, weights, latents(model, weights, x, context), context)
        return projected._replace(gate=gate_logits(model, weights, x, context))
    names = [name for name in ("query", "key", "value", "gate") if name in part.table]
    flat = dict(zip(names, project_together(x, context, *(getattr(weights, name) for name in names)), strict=True))
    query, key = (in_heads(model, flat[name], getattr(weights, f"{name}_norm", None)) for name in ("query", "key"))
    value = in_heads(model, flat.get("value", flat["key"]))
    if options.value_norm:
        value = unit_rms(value, model.norm_epsilon).astype(x.dtype)
    if options.clip:
        query, key, value = (each.clip(-options.clip, options.clip) for each in (query, key, value))
    return Projected(query, key, value, flat.get("gate"))


def in_heads(model: ModelSpec, flat: Array, norm: RMSNorm | None = None) -> Array:
    """Splits a projection's output into heads. A QK-norm covers the whole output or each head, as the model says."""
    shape = (*flat.shape[:2], -1, model.head_dim)
    if norm is None:
        return flat.reshape(shape)
    return norm(flat).reshape(shape) if model.qk_norm == "projection" else norm(flat.reshape(shape))


def gate_logits(model: ModelSpec, weights: Any, x: Array, context: Context) -> Array | None:
    """Returns the logits of the output gate, if the model has one."""
    return weights.gate(x, context) if model.attention_gate else None


def sink_logits(model: ModelSpec, weights: Any) -> Array | None:
    """Returns the logit of each head's attention sink in float32, if the model has sinks."""
    return weights.sinks[...].astype(jnp.float32) if model.attention_options.sinks else None


def attend(part: Attention, weights: Any, projected: Projected, context: Context) -> Output:
    """Applies RoPE, the attention kernel, the output gate and the output projection."""
    assert part.sublayer
    stack = part.sublayer.stack

    def settings_in(layer: LayerSpec) -> Any:
        return next((each.settings for each in layer.sublayers if each.stack == stack), None)

    mixed, max_logits = context.switch(settings_in, partial(_mix, part.sized, weights, context), projected)
    value = output(weights, mixed, projected.gate, context)
    return Output(value, metrics={} if max_logits is None else {"max_logits": Statistic(max_logits, MaxLogits())})


def output(weights: Any, mixed: Array, gate: Array | None, context: Context) -> Array:
    """Applies the output gate and the output projection to the heads' results [sequence, token, head, dim]."""
    mixed = mixed.reshape(*mixed.shape[:2], -1)
    if gate is not None:
        mixed = (mixed * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(mixed.dtype)
    return weights.out(mixed, context)


def positioned(
    model: ModelSpec, weights: Any, context: Context, layer: AttentionSpec, projected: Projected
) -> tuple[Array, Array]:
    """Returns the scaled queries and the keys after RoPE, in the type of the values."""
    query, key = _rotated(model, context, layer.rope, projected)
    query = query.astype(jnp.float32) * _query_scale(model, weights, layer, context.positions)
    return query.astype(projected.value.dtype), key.astype(projected.value.dtype)


def latents(model: ModelSpec, weights: Any, x: Array, context: Context) -> Latents:
    """Projects as multi-head latent attention does: through narrow ranks, with one RoPE key for all heads."""
    latent = model.latent
    assert latent
    if latent.query_rank:
        narrow_query, narrow = project_together(x, context, weights.query_down, weights.key_value_down)
        narrow_query = weights.query_rank_norm(narrow_query)
        query = weights.query_up(narrow_query, context)
    else:
        narrow_query, query, narrow = x, weights.query(x, context), weights.key_value_down(x, context)
    narrow, rope_key = jnp.split(narrow, [latent.key_value_rank], axis=-1)
    query = query.reshape(*x.shape[:2], model.query_heads, -1)
    return Latents(narrow_query, query, weights.key_value_norm(narrow), rope_key[:, :, None])


def expanded(model: ModelSpec, weights: Any, narrow: Latents, context: Context) -> Projected:
    """Projects the vector that the heads share into each head's key and value."""
    both = weights.key_value_up(narrow.key_value, context).reshape(*narrow.query.shape[:3], -1)
    key, value = jnp.split(both, [model.head_dim - narrow.rope_key.shape[-1]], axis=-1)
    return Projected(narrow.query, key, value, rope_key=narrow.rope_key)


def _mix(
    model: ModelSpec, weights: Any, context: Context, layer: AttentionSpec, projected: Projected
) -> tuple[Array, Array | None]:
    """Returns the heads' results and, if the model reports them, the max logit of each [sequence, head]."""
    (query, key), value = positioned(model, weights, context, layer, projected), projected.value
    sinks = sink_logits(model, weights)
    if context.cache is not None:
        key, value = ops.appended("keys", key, context), ops.appended("values", value, context)
        mask = in_reach(context.positions[:, :, None], jnp.arange(key.shape[1]), layer)
        return masked(query, key, value, mask, model.attention_cap, sinks), None
    if context.branches:
        return context.branches.attend(query, key, value, layer, model.attention_cap, sinks), None

    segments = context.segments
    if layer.chunked and layer.window and layer.window < query.shape[1]:
        segments = _chunk_segments(context, layer.window)
    operands = query, key, value, segments, layer.window
    mixed = attention_kernel(*operands, model.attention_cap, context.target, sinks)
    if not model.reports_logits:
        return mixed, None
    return mixed, jnp.where(context.real[..., None], largest_scores(*operands, context.target), -jnp.inf).max(1)


def _rotated(model: ModelSpec, context: Context, rope: RopeSpec | None, projected: Projected) -> tuple[Array, Array]:
    query, key, rope_key = projected.query, projected.key, projected.rope_key
    if rope_key is None:
        if rope:
            query, key = (context.rotations[rope](each, rope.neighbours) for each in (query, key))
            if model.qk_norm == "rotated":
                query, key = unit_rms(query, model.norm_epsilon), unit_rms(key, model.norm_epsilon)
        return query, key
    if rope:
        plain, turned = jnp.split(query, [key.shape[-1]], axis=-1)
        turned, rope_key = (context.rotations[rope](each, rope.neighbours) for each in (turned, rope_key))
        query = jnp.concatenate([plain, turned], axis=-1)
    rope_key = jnp.broadcast_to(rope_key.astype(key.dtype), (*key.shape[:3], rope_key.shape[-1]))
    return query, jnp.concatenate([key, rope_key], axis=-1)


def _query_scale(model: ModelSpec, weights: Any, layer: AttentionSpec, positions: Array) -> Any:
    scale: Any = model.scales.query
    if model.scalable_softmax:
        scale *= jnp.log1p(positions)[:, :, None, None] * weights.softmax_scale[...][:, None]
    if (temperature := model.attention_options.temperature) and not layer.rope:
        floor, size = temperature
        scale *= 1 + size * jnp.log1p((positions + 1) // floor)[:, :, None, None]
    if by_position := model.attention_options.position_scale:
        period, size = by_position
        scale *= 1 + size * jnp.log1p(positions // period)[:, :, None, None]
    return scale


def _chunk_segments(context: Context, size: int) -> Array:
    """Returns segment ids that also change with each chunk of a document."""
    chunks = jnp.broadcast_to(context.positions // size, context.tokens.shape)
    return chunks if context.segments is None else chunks + context.segments * (chunks.shape[1] // size + 1)
