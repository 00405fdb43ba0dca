"""The forward pass of KDA and Gated DeltaNet."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from maxtext.kernels.barrier import materialised
from maxtext.kernels.convolution import silu_convolution
from maxtext.kernels.delta_rule import delta_rule
from maxtext.layers.delta_rule.keys import DeltaSpec
from maxtext.layers.delta_rule.spec import DeltaPart, delta_weights
from maxtext.models.context import Context
from maxtext.models.declared import Declared
from maxtext.models.linear import together
from maxtext.models.norm import unit_rms
from maxtext.parallel.context import on_whole_rows
from maxtext.specs.model import ModelSpec


def build(part: DeltaPart) -> "DeltaAttention":
    return (GatedDeltaNet if part.delta.scalar_decay else DeltaAttention)(part.model, part.delta)


class DeltaAttention(Declared):
    def __init__(self, spec: ModelSpec, delta: DeltaSpec) -> None:
        super().__init__(spec, delta_weights(spec, delta))
        self.delta = delta

    def __call__(self, x: Array, context: Context) -> Array:
        target = context.target
        query, key, value = together(x, target, self.query, self.key, self.value)
        steps = self.decay_out(self.decay_in(x, target), target)
        mixed = self._mixed(context, query, key, value, steps, self.beta(x, target))
        gate = self.gate_out(self.gate_in(x, target), target)
        gate = jax.nn.sigmoid(self._heads(gate + self.gate_bias[...] if self.delta.gate_bias else gate))
        return self.out((self.out_norm(mixed) * gate).astype(x.dtype).reshape(*x.shape[:2], -1), target)

    def _mixed(self, context: Context, query: Array, key: Array, value: Array, steps: Array, beta: Array) -> Array:
        """From the projections [row, token, channel] to the rule's output [row, token, head, dim]."""
        delta, rules, tuning, dtype = self.delta, context.target.rules, context.target.tuning, value.dtype

        def convolved(projected: Array, name: str, dim: int) -> Array:
            taps = getattr(self, name)[...]
            if cache := context.prefixes:
                flat = cache.with_last(name, taps.shape[-1] - 1, lambda x: silu_convolution(x, taps, None), projected)
            else:
                flat = silu_convolution(projected, taps, context.positions)
            return flat.reshape(*flat.shape[:2], -1, dim)

        query = _unit(convolved(query, "query_conv", delta.key_dim)) * delta.key_dim**-0.5
        key = _unit(convolved(key, "key_conv", delta.key_dim))
        value = convolved(value, "value_conv", delta.value_dim)
        steps = self._heads(steps.astype(jnp.float32) + self.decay_bias[...])
        log_decay = -jnp.exp(self.log_rate[...].astype(jnp.float32))[:, None] * jax.nn.softplus(steps)
        beta = delta.beta_limit * jax.nn.sigmoid(self._heads(beta))

        def rule(segments: Array | None, *arrays: Array) -> Array:
            def mix(query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> Array:
                return delta_rule(query, key, value, log_decay, beta, segments, tuning).astype(dtype)

            return on_whole_rows(mix, *arrays) if tuning.context else mix(*arrays)

        # Where devices outnumber the heads of keys, several hold each.
        ways = rules.size(rules.tensor + rules.axes("context"))
        if (copies := ways // math.gcd(ways, key.shape[2])) > 1:
            query, key = (jnp.repeat(each, copies, axis=2) for each in (query, key))
        on_devices = rules.local(rule, [PartitionSpec(rules.batch), *[rules.wide] * 5], rules.wide)
        operands = (*(each.astype(dtype) for each in (query, key, value)), log_decay, beta)
        if context.prefixes:
            return context.prefixes.delta_rule(*operands)
        return checkpoint_name(on_devices(context.segments, *operands), "context")

    def _heads(self, flat: Array) -> Array:
        return flat.astype(jnp.float32).reshape(*flat.shape[:2], self.delta.heads, -1)


class GatedDeltaNet(DeltaAttention):
    def __call__(self, x: Array, context: Context) -> Array:
        *projected, gate = together(x, context, self.query, self.key, self.value, self.gate)
        mixed = self._mixed(context, *projected, *together(x, context, self.decay, self.beta))
        gated = unit_rms(mixed, self.delta.norm_epsilon) * self.out_norm_gain[...] * jax.nn.silu(self._heads(gate))
        return self.out(gated.astype(x.dtype).reshape(*x.shape[:2], -1), context)


def _unit(x: Array) -> Array:
    x = materialised(x).astype(jnp.float32)  # Or XLA would keep the convolution's float32 result.
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
