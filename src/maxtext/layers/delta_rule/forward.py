"""The forward pass of KDA and Gated DeltaNet."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from maxtext.kernels.barrier import materialize
from maxtext.kernels.delta_rule import delta_rule, from_state
from maxtext.layers import ops
from maxtext.layers.delta_rule.keys import DeltaSpec
from maxtext.models.context import Context
from maxtext.models.linear import project_together
from maxtext.models.norm import unit_rms
from maxtext.parallel.context import on_whole_sequences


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
    gated = unit_rms(mixed, delta.norm_epsilon) * weights.out_norm_gain[...] * jax.nn.silu(_heads(delta, gate))
    return weights.out(gated.astype(x.dtype).reshape(*x.shape[:2], -1), context)


def recurrence(context: Context, query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> Array:
    """Runs the job's kernel for the gated delta rule on [sequence, token, head, dim], or continues from the cache."""
    rules, tuning, dtype = context.target.rules, context.target.tuning, value.dtype
    # Where devices outnumber the heads of keys, several hold each.
    ways = rules.size(rules.tensor + rules.axes("context"))
    if (copies := ways // math.gcd(ways, key.shape[2])) > 1:
        query, key = (jnp.repeat(each, copies, axis=2) for each in (query, key))
    query, key = query.astype(dtype), key.astype(dtype)
    if context.cache is not None:
        log_decay, beta = (jnp.where(context.real[:, :, None, None], each, 0) for each in (log_decay, beta))
        context.cache["state"], output = from_state(context.cache["state"], query, key, value, log_decay, beta)
        return output.astype(dtype)

    def on_device(segments: Array | None, *arrays: Array) -> Array:
        def mix(query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> Array:
            return delta_rule(query, key, value, log_decay, beta, segments, tuning).astype(dtype)

        return on_whole_sequences(mix, *arrays) if tuning.context else mix(*arrays)

    sharded = rules.shard_map(on_device, [PartitionSpec(rules.batch), *[rules.wide] * 5], rules.wide)
    return checkpoint_name(sharded(context.segments, query, key, value, log_decay, beta), "context")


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
