"""The forward pass of KDA and Gated DeltaNet."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.barrier import materialize
from maxtext.kernels.delta_rule import delta_rule, from_state
from maxtext.layers import ops
from maxtext.layers.delta_rule.keys import DeltaSpec
from maxtext.layers.recurrence import by_heads, continued
from maxtext.models.context import Context
from maxtext.models.linear import project_together
from maxtext.models.norm import unit_rms


def kimi_delta_attention(delta: DeltaSpec, weights: Any, x: Array, context: Context) -> Array:
    query, key, value = project_together(x, context, weights.query, weights.key, weights.value)
    steps = weights.decay_out(weights.decay_in(x, context), context)
    mixed = _mixed(delta, weights, context, query, key, value, steps, weights.beta(x, context))
    gate = weights.gate_out(weights.gate_in(x, context), context)
    gate = jax.nn.sigmoid(_heads(delta, gate + weights.gate_bias[...] if delta.gate_bias else gate))
    return weights.out((weights.out_norm(mixed) * gate).astype(x.dtype).reshape(*x.shape[:2], -1), context)


def gated_delta_net(delta: DeltaSpec, weights: Any, x: Array, context: Context) -> Array:
    *projected, gate = project_together(x, context, weights.query, weights.key, weights.value, weights.gate)
    mixed = _mixed(delta, weights, context, *projected, *project_together(x, context, weights.decay, weights.beta))
    gate = getattr(jax.nn, delta.gate_activation)(_heads(delta, gate))
    gated = unit_rms(mixed, delta.norm_epsilon) * weights.out_norm_gain[...] * gate
    return weights.out(gated.astype(x.dtype).reshape(*x.shape[:2], -1), context)


def recurrence(context: Context, query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> Array:
    """Runs the job's kernel for the gated delta rule on [sequence, token, head, dim], or continues from the cache."""
    operands = query.astype(value.dtype), key.astype(value.dtype), value, log_decay, beta
    if context.cache is not None:
        return continued(from_state, context, *operands).astype(value.dtype)
    return by_heads(partial(delta_rule, tuning=context.target.tuning), context, *operands)


def _mixed(
    delta: DeltaSpec, weights: Any, context: Context, query: Array, key: Array, value: Array, steps: Array, beta: Array
) -> Array:
    """Maps the projections [sequence, token, channel] to the rule's output [sequence, token, head, dim]."""

    def convolved(projected: Array, name: str, dim: int) -> Array:
        flat = ops.silu_convolution(projected, getattr(weights, name)[...], context, name)
        return flat.reshape(*flat.shape[:2], -1, dim)

    query = _l2_normalized(convolved(query, "query_conv", delta.key_dim)) * delta.key_dim**-0.5
    key = _l2_normalized(convolved(key, "key_conv", delta.key_dim))
    value = convolved(value, "value_conv", delta.value_dim)
    steps = _heads(delta, steps.astype(jnp.float32) + weights.decay_bias[...])
    log_decay = -jnp.exp(weights.log_rate[...].astype(jnp.float32))[:, None] * jax.nn.softplus(steps)
    return recurrence(context, query, key, value, log_decay, delta.beta_limit * jax.nn.sigmoid(_heads(delta, beta)))


def _heads(delta: DeltaSpec, flat: Array) -> Array:
    return flat.astype(jnp.float32).reshape(*flat.shape[:2], delta.heads, -1)


def _l2_normalized(x: Array) -> Array:
    x = materialize(x).astype(jnp.float32)  # Or XLA would keep the convolution's float32 result.
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
