"""The weighted hidden units of gated experts, with a gradient in the form that XLA makes one GPU kernel of."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

Activation = Callable[[Array, Array], Array]  # Of gate and up, entry by entry.


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def gated_units(activation: Activation, both: Array, weights: Array, used: Array) -> Array:
    """activation(gate, up) x weights [row, 1], for `both` [row, gate or up, width]. Only `used` rows count."""
    return _forward(activation, both, weights, used)[0]


def _forward(activation: Activation, both: Array, weights: Array, used: Array) -> tuple[Array, Any]:
    gate, up = checkpoint_name(both[:, 0], "mlpwi_0"), checkpoint_name(both[:, 1], "mlpwi_1")
    return (activation(gate, up) * weights).astype(both.dtype), (gate, up, weights, used)


def _backward(activation: Activation, residuals: Any, gradient: Array) -> tuple[Any, ...]:
    """All of it has the shape of `both`, so the sum for the weights can write the other gradient as it goes."""
    gate, up, weights, used = residuals
    shape = len(gate), 2, gate.shape[1]
    row, half = (lax.broadcasted_iota(jnp.int32, shape, side) for side in (0, 1))
    gate, up, gradient = (jnp.broadcast_to(array[:, None], shape) for array in (gate, up, gradient))
    # Without the mask, XLA would compute the activation once for all its uses, and hold it in memory.
    hidden, pull_back = jax.vjp(activation, jnp.where(row < used, gate, 0), up)
    d_both = jnp.where(half == 0, *pull_back((gradient * weights[:, None]).astype(hidden.dtype)))
    d_weights = jnp.where(half == 1, gradient.astype(weights.dtype) * hidden, 0).sum((1, 2))
    return lax.optimization_barrier(d_both), d_weights[:, None], None


gated_units.defvjp(_forward, _backward)
