"""The forward pass of Mamba-2."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.barrier import materialize
from maxtext.kernels.state_space import from_state, state_space
from maxtext.layers import ops
from maxtext.layers.mamba.kernels import chunk_size
from maxtext.layers.mamba.keys import MambaSpec
from maxtext.layers.recurrence import by_heads, continued
from maxtext.models.context import Context
from maxtext.models.linear import project_together
from maxtext.models.norm import unit_rms


def mamba_block(mamba: MambaSpec, norm_epsilon: float, weights: Any, x: Array, context: Context) -> Array:
    def split(array: Array, parts: int) -> Array:
        return array.reshape(*x.shape[:2], parts, -1)

    def convolved(projected: Array, name: str) -> Array:
        bias = getattr(weights, f"{name}_conv_bias")[...] if mamba.conv_bias else None
        return ops.silu_convolution(projected, getattr(weights, f"{name}_conv")[...], context, name, bias)

    query, key, value, gate = project_together(x, context, weights.query, weights.key, weights.value, weights.gate)
    query, key = split(convolved(query, "query"), mamba.groups), split(convolved(key, "key"), mamba.groups)
    value = split(convolved(value, "value"), mamba.heads)
    steps = jax.nn.softplus(weights.step(x, context).astype(jnp.float32) + weights.step_bias[...])
    steps = steps.clip(mamba.min_step or None, mamba.max_step)
    log_decay = -jnp.exp(weights.log_rate[...].astype(jnp.float32)) * steps

    operands = query, key, (value * steps[..., None]).astype(x.dtype), log_decay[..., None]
    if context.cache is None:
        mixed = by_heads(partial(state_space, chunk=chunk_size(context.target.tuning)), context, *operands)
    else:
        mixed = continued(from_state, context, *operands)
    mixed = mixed + weights.skip[...].astype(jnp.float32)[:, None] * value
    gated = split(mixed, mamba.groups) * jax.nn.silu(split(gate, mamba.groups).astype(jnp.float32))
    gated = materialize(gated.astype(x.dtype))  # Or XLA would keep it in float32.
    normed = unit_rms(gated, norm_epsilon).reshape(gate.shape) * weights.out_norm_gain[...]
    return weights.out(normed.astype(x.dtype), context)
