"""KDA's forward pass."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from maxtext.kernels.delta_rule import delta_rule
from maxtext.layers.delta_rule.keys import DeltaSpec
from maxtext.layers.delta_rule.spec import DeltaPart, delta_weights
from maxtext.models.context import Context
from maxtext.models.declared import Declared
from maxtext.models.linear import together
from maxtext.parallel.context import on_whole_rows
from maxtext.specs.model import ModelSpec


def build(part: DeltaPart) -> "DeltaAttention":
    return DeltaAttention(part.model, part.delta)


class DeltaAttention(Declared):
    def __init__(self, spec: ModelSpec, delta: DeltaSpec) -> None:
        super().__init__(spec, delta_weights(spec, delta))
        self.delta = delta

    def __call__(self, x: Array, context: Context) -> Array:
        target = context.target

        def heads(flat: Array) -> Array:
            return flat.astype(jnp.float32).reshape(*x.shape[:2], self.delta.heads, -1)

        def convolved(projected: Array, taps: nnx.Param[Array]) -> Array:
            return heads(jax.nn.silu(_causal_convolution(projected, taps[...], context.positions)))

        query, key, value = together(x, target, self.query, self.key, self.value)
        query = _unit(convolved(query, self.query_conv)) * self.delta.key_dim**-0.5
        key = _unit(convolved(key, self.key_conv))
        value = convolved(value, self.value_conv)
        steps = self.decay_out(self.decay_in(x, target), target).astype(jnp.float32) + self.decay_bias[...]
        log_decay = -jnp.exp(self.log_rate[...].astype(jnp.float32))[:, None] * jax.nn.softplus(heads(steps))
        beta = self.delta.beta_limit * jax.nn.sigmoid(heads(self.beta(x, target)))

        def rule(segments: Array | None, *arrays: Array) -> Array:
            mix = partial(delta_rule, segments=segments, tuning=target.tuning)
            return on_whole_rows(mix, *arrays) if target.tuning.context else mix(*arrays)

        rules, operands = target.rules, (*(a.astype(x.dtype) for a in (query, key, value)), log_decay, beta)
        mixed = rules.local(rule, [PartitionSpec(rules.batch), *[rules.wide] * 5], rules.wide)(
            context.segments, *operands
        )
        mixed = checkpoint_name(mixed, "context")
        gate = jax.nn.sigmoid(heads(self.gate_out(self.gate_in(x, target), target) + self.gate_bias[...]))
        return self.out((self.out_norm(mixed) * gate).astype(x.dtype).reshape(*x.shape[:2], -1), target)


def _causal_convolution(x: Array, taps: Array, positions: Array) -> Array:
    """Each channel alone, in float32. The last tap is the current token, and none reaches before position 0."""
    count, length = taps.shape[-1], x.shape[1]
    padded = jnp.pad(x.astype(jnp.float32), ((0, 0), (count - 1, 0), (0, 0)))
    terms = (
        jnp.where(positions[:, :, None] >= count - 1 - tap, padded[:, tap : tap + length], 0) * taps[:, 0, tap]
        for tap in range(count)
    )
    return reduce(jnp.add, terms)


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
