"""Latent attention: queries, keys and values come from narrow projections, and all heads share one RoPE key."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from maxtext.layers.attention.keys import RopeSpec
from maxtext.layers.attention.module import Attention
from maxtext.layers.attention.spec import AttentionPart
from maxtext.models.context import Context
from maxtext.models.linear import together


def build(part: AttentionPart) -> "LatentAttention":
    return LatentAttention(part.model, part.layer)


class LatentAttention(Attention):
    def _projected(self, x: Array, context: Context) -> tuple[Array, Any, Array, Array | None]:
        """A key is two arrays: each head's own part, and the one that they share."""
        latent, heads = self.spec.latent, (*x.shape[:2], self.spec.query_heads, -1)
        assert latent
        if latent.query_rank:
            narrow_query, narrow = together(x, context, self.query_down, self.key_value_down)
            query = self.query_up(self.query_rank_norm(narrow_query), context)
        else:
            query, narrow = self.query(x, context), self.key_value_down(x, context)
        narrow, shared = jnp.split(narrow, [latent.key_value_rank], axis=-1)
        both = self.key_value_up(self.key_value_norm(narrow), context).reshape(heads)
        own, value = jnp.split(both, [self.spec.head_dim - latent.rope_dim], axis=-1)
        gate = self.gate(x, context) if self.spec.attention_gate else None
        return query.reshape(heads), (own, shared[:, :, None]), value, gate

    def _positioned(self, context: Context, rope: RopeSpec | None, query: Array, key: Any) -> tuple[Array, Array]:
        own, shared = key
        if rope:
            plain, turned = jnp.split(query, [own.shape[-1]], axis=-1)
            turned, shared = (context.rotations[rope](each, rope.neighbours) for each in (turned, shared))
            query = jnp.concatenate([plain, turned], axis=-1)
        shared = jnp.broadcast_to(shared.astype(own.dtype), (*own.shape[:3], shared.shape[-1]))
        return query, jnp.concatenate([own, shared], axis=-1)
