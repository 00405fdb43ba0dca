"""Attention's forward pass."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.attention import attend
from maxtext.layers.attention.keys import AttentionSpec
from maxtext.layers.attention.spec import AttentionPart
from maxtext.models.context import Context
from maxtext.models.declared import Declared
from maxtext.models.linear import together
from maxtext.models.norm import NoNorm, RMSNorm
from maxtext.specs.model import ModelSpec


def build(part: AttentionPart) -> "Attention":
    return Attention(part.sized, part.layer.mixer if part.layer else part.name)


class Attention(Declared):
    def __init__(self, spec: ModelSpec, stack: str = "attention") -> None:
        super().__init__(spec, AttentionPart(spec).table)
        self.spec, self.stack = spec, stack
        if not spec.qk_norm:
            self.query_norm, self.key_norm = NoNorm(), NoNorm()

    def __call__(self, x: Array, context: Context) -> Array:
        spec, target = self.spec, context.target
        scale: Any = spec.scales.query
        if spec.scalable_softmax:
            scale *= jnp.log1p(context.positions)[:, :, None, None] * self.softmax_scale[...][:, None]

        def mix(layer: AttentionSpec, query: Array, key: Array, value: Array) -> Array:
            if layer.rope:
                rotate = context.rotations[layer.rope]
                query, key = rotate(query), rotate(key)
            query, key = (query.astype(jnp.float32) * scale).astype(x.dtype), key.astype(x.dtype)
            return attend(query, key, value, context.segments, layer.window, spec.attention_cap, target)

        linears = self.query, self.key, self.value, *([self.gate] if spec.attention_gate else [])
        query, key, value, *gates = together(x, target, *linears)
        query, key, value = map(self._heads, (query, key, value), (self.query_norm, self.key_norm, NoNorm()))
        mixed = context.switch(
            lambda layer: layer.attention if layer.mixer == self.stack else None, mix, query, key, value
        )
        mixed = mixed.reshape(*x.shape[:2], -1)
        for gate in gates:
            mixed = (mixed * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(x.dtype)
        return self.out(mixed, target)

    def _heads(self, x: Array, norm: RMSNorm | NoNorm) -> Array:
        """[row, token, head * dim] to [row, token, head, dim], normalised."""
        shape = (*x.shape[:2], -1, self.spec.head_dim)
        return norm(x).reshape(shape) if self.spec.qk_norm == "projection" else norm(x.reshape(shape))
