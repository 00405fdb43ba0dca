"""The heads of a layer that reuses another layer's keys and values."""

from typing import Any

from jax import Array

from maxtext.layers.attention.forward import Projected
from maxtext.models.context import Context
from maxtext.specs.model import ModelSpec


def with_shared_heads(
    model: ModelSpec, weights: Any, x: Array, key: Array, value: Array, context: Context
) -> Projected:
    """Projects the layer's own queries and gate, and puts them beside the shared keys and values."""
    query, shape = weights.query(x, context), (*x.shape[:2], model.query_heads, model.head_dim)
    if model.qk_norm == "projection":
        query = weights.query_norm(query)
    query = query.reshape(shape)
    if model.qk_norm in ("head", "head_gains"):
        query = weights.query_norm(query)
    if limit := model.attention_options.clip:
        query = query.clip(-limit, limit)
    return Projected(query, key, value, weights.gate(x, context) if model.attention_gate else None)
