"""The heads of a layer that reuses another layer's keys and values."""

from typing import Any

from jax import Array

from maxtext.layers.attention.forward import Projected, gate_logits, in_heads
from maxtext.models.context import Context
from maxtext.specs.model import ModelSpec


def with_shared_heads(
    model: ModelSpec, weights: Any, x: Array, key: Array, value: Array, context: Context
) -> Projected:
    """Projects the layer's own queries and gate, and puts them beside the shared keys and values."""
    query = in_heads(model, weights.query(x, context), getattr(weights, "query_norm", None))
    if limit := model.attention_options.clip:
        query = query.clip(-limit, limit)
    return Projected(query, key, value, gate_logits(model, weights, x, context))
