"""Attention's forward pass."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.attention import attend, largest_scores
from maxtext.layers.attention.keys import AttentionSpec, RopeSpec
from maxtext.layers.attention.spec import AttentionPart
from maxtext.models.context import Context
from maxtext.models.declared import Declared
from maxtext.models.linear import together
from maxtext.models.norm import NoNorm, RMSNorm, unit_rms
from maxtext.specs.model import LayerSpec, ModelSpec


def build(part: AttentionPart) -> "Attention":
    return Attention(part.model, part.layer)


class Attention(Declared):
    def __init__(self, spec: ModelSpec, layer: LayerSpec | None = None) -> None:
        """It serves every layer that shares its stack with `layer`."""
        part = AttentionPart(spec, layer)
        super().__init__(spec, part.table)
        self.spec, self.stack = part.sized, layer.mixer if layer else part.name
        if "query_norm" not in part.table:
            self.query_norm, self.key_norm = NoNorm(), NoNorm()

    def __call__(self, x: Array, context: Context) -> Array:
        return self.watched(x, context)[0]

    def watched(self, x: Array, context: Context) -> tuple[Array, Array | None]:
        """Also gives the largest logit of each [row, head], if the context asks for it."""

        def own(layer: LayerSpec) -> AttentionSpec | None:
            return layer.attention if layer.mixer == self.stack else None

        *operands, gate = self._projected(x, context)
        mixed, largest = context.switch(own, partial(self._mix, context), *operands)
        mixed = mixed.reshape(*x.shape[:2], -1)
        if gate is not None:
            mixed = (mixed * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(x.dtype)
        return self.out(mixed, context.target), largest

    def _projected(self, x: Array, context: Context) -> tuple[Array, Any, Array, Array | None]:
        """Queries, keys and values as [row, token, head, dim], and the gate."""
        options = self.spec.attention_options
        linears = {name: getattr(self, name) for name in ("query", "key", "value", "gate") if hasattr(self, name)}
        made = dict(zip(linears, together(x, context.target, *linears.values()), strict=True))
        query, key = self._heads(made["query"], self.query_norm), self._heads(made["key"], self.key_norm)
        value = self._heads(made.get("value", made["key"]), NoNorm())
        if options.value_norm:
            value = unit_rms(value, self.spec.norm_epsilon).astype(x.dtype)
        if options.clip:
            query, key, value = (each.clip(-options.clip, options.clip) for each in (query, key, value))
        return query, key, value, made.get("gate")

    def _positioned(self, context: Context, rope: RopeSpec | None, query: Array, key: Any) -> tuple[Array, Array]:
        if rope:
            query, key = (context.rotations[rope](each, rope.neighbours) for each in (query, key))
            if self.spec.qk_norm == "rotated":
                query, key = unit_rms(query, self.spec.norm_epsilon), unit_rms(key, self.spec.norm_epsilon)
        return query, key

    def _mix(
        self, context: Context, layer: AttentionSpec, query: Array, key: Any, value: Array
    ) -> tuple[Array, Array | None]:
        spec, segments = self.spec, context.segments
        query, key = self._positioned(context, layer.rope, query, key)
        query = (query.astype(jnp.float32) * self._scale(layer, context.positions)).astype(value.dtype)
        if layer.chunked and layer.window and layer.window < query.shape[1]:
            segments = _chunks(context, layer.window)
        sinks = self.sinks[...].astype(jnp.float32) if spec.attention_options.sinks else None
        operands = query, key.astype(value.dtype), value, segments, layer.window
        if context.prefixes:
            return context.prefixes.attend(*operands[:3], layer, spec.attention_cap, sinks), None
        mixed = attend(*operands, spec.attention_cap, context.target, sinks)
        if not context.watched_heads:
            return mixed, None
        return mixed, jnp.where(context.real[..., None], largest_scores(*operands, context.target), -jnp.inf).max(1)

    def _scale(self, layer: AttentionSpec, positions: Array) -> Any:
        """Of the queries."""
        scale: Any = self.spec.scales.query
        if self.spec.scalable_softmax:
            scale *= jnp.log1p(positions)[:, :, None, None] * self.softmax_scale[...][:, None]
        if (temperature := self.spec.attention_options.temperature) and not layer.rope:
            floor, size = temperature
            scale *= 1 + size * jnp.log1p((positions + 1) // floor)[:, :, None, None]
        return scale

    def _heads(self, x: Array, norm: RMSNorm | NoNorm) -> Array:
        """[row, token, head * dim] to [row, token, head, dim], normalised."""
        shape = (*x.shape[:2], -1, self.spec.head_dim)
        return norm(x).reshape(shape) if self.spec.qk_norm == "projection" else norm(x.reshape(shape))


def _chunks(context: Context, size: int) -> Array:
    """Segments that also end with each chunk of a document."""
    chunks = jnp.broadcast_to(context.positions // size, context.tokens.shape)
    return chunks if context.segments is None else chunks + context.segments * (chunks.shape[1] // size + 1)
