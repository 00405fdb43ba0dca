"""The weighted hidden units of gated experts, with a gradient in the form that XLA makes one GPU kernel of."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

Activation = Callable[[Array, Array], Array]  # An elementwise function of gate and up.


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def gated_units(activation: Activation, gate_up: Array, weights: Array, used: Array) -> Array:
    """Returns activation(gate, up) * weights, for `gate_up` [row, 2, width] and `weights` [row, 1].

    Only the first `used` rows are defined.
    """
    return _forward(activation, gate_up, weights, used)[0]


def _forward(activation: Activation, gate_up: Array, weights: Array, used: Array) -> tuple[Array, Any]:
    gate, up = checkpoint_name(gate_up[:, 0], "mlpwi_0"), checkpoint_name(gate_up[:, 1], "mlpwi_1")
    return (activation(gate, up) * weights).astype(gate_up.dtype), (gate, up, weights, used)


def _backward(activation: Activation, residuals: Any, gradient: Array) -> tuple[Any, ...]:
    """Computes everything in the shape of `gate_up`, so that XLA makes both gradients in one kernel."""
    gate, up, weights, used = residuals
    shape = len(gate), 2, gate.shape[1]
    row, half = (lax.broadcasted_iota(jnp.int32, shape, dim) for dim in (0, 1))
    gate, up, gradient = (jnp.broadcast_to(array[:, None], shape) for array in (gate, up, gradient))
    # Without the mask, XLA would compute the activation once for all its uses, and hold it in memory.
    hidden, pull_back = jax.vjp(activation, jnp.where(row < used, gate, 0), up)
    d_gate_up = jnp.where(half == 0, *pull_back((gradient * weights[:, None]).astype(hidden.dtype)))
    d_weights = jnp.where(half == 1, gradient.astype(weights.dtype) * hidden, 0).sum((1, 2))
    return lax.optimization_barrier(d_gate_up), d_weights[:, None], None


gated_units.defvjp(_forward, _backward)
