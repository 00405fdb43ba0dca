"""Grouped-query self-attention."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxtext.kernels.attention import attend
from maxtext.models.context import Context
from maxtext.models.linear import Linear, together
from maxtext.models.norm import NoNorm, RMSNorm, norm_if
from maxtext.models.weights import Init, declare, matrix_init
from maxtext.specs.model import AttentionSpec, ModelSpec


class Attention(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        width, queries, keys = spec.emb_dim, spec.query_heads * spec.head_dim, spec.kv_heads * spec.head_dim
        init = matrix_init(spec, width, truncated=False)
        query_init = matrix_init(spec, width, truncated=False, gain=spec.folded_query_scale)
        self.query = Linear(spec, "query_proj", query_init, embed=width, heads=queries)
        self.key = Linear(spec, "key_proj", init, embed=width, heads=keys)
        self.value = Linear(spec, "value_proj", init, embed=width, heads=keys)
        self.out = Linear(spec, "out_proj", matrix_init(spec, queries, truncated=False), heads=queries, embed=width)
        self.query_norm = norm_if(bool(spec.qk_norm), spec, *spec.qk_gains(spec.query_heads))
        self.key_norm = norm_if(bool(spec.qk_norm), spec, *spec.qk_gains(spec.kv_heads))
        if spec.attention_gate:
            self.gate = Linear(spec, "query_proj", init, embed=width, heads=queries)
        if spec.scalable_softmax:
            self.softmax_scale = declare(spec, Init(mean=1), head=spec.query_heads)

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
        mixed = context.switch(lambda layer: layer.attention, mix, query, key, value).reshape(*x.shape[:2], -1)
        for gate in gates:
            mixed = (mixed * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(x.dtype)
        return self.out(mixed, target)

    def _heads(self, x: Array, norm: RMSNorm | NoNorm) -> Array:
        """[row, token, head * dim] to [row, token, head, dim], normalised."""
        shape = (*x.shape[:2], -1, self.spec.head_dim)
        return norm(x).reshape(shape) if self.spec.qk_norm == "projection" else norm(x.reshape(shape))
