"""Keeps the amax history of delayed scaling: the largest magnitudes of each matmul's operands in recent steps."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from maxtext.optimizers import Optimizer, wrapping

STEPS = 1024


class AmaxHistory(NamedTuple):
    wrapped: Any
    amax_history: dict[str, Array]  # [layer, operand, step], newest first.


def with_amax_history(optimizer: Optimizer, shapes: dict[str, tuple[int, ...]]) -> Optimizer:
    """Adds the history to an optimizer's state. `update` then takes the step's own magnitudes as `amax`."""

    def init(params: Any) -> AmaxHistory:
        history = {name: jnp.zeros((*shape, STEPS)) for name, shape in shapes.items()}
        return AmaxHistory(optimizer.transformation.init(params), history)

    def update(gradients: Any, state: AmaxHistory, params: Any = None, **step: Any) -> tuple[Any, AmaxHistory]:
        amax = step.pop("amax")
        updates, wrapped = optimizer.transformation.update(gradients, state.wrapped, params, **step)
        history = {name: jnp.roll(past, 1, -1).at[..., 0].set(amax[name]) for name, past in state.amax_history.items()}
        return updates, AmaxHistory(wrapped, history)

    return wrapping(optimizer, optax.GradientTransformationExtraArgs(init, update))


def recent(state: Any) -> dict[str, Array]:
    """Returns the largest magnitude in each history, which matmuls scale by. It is empty without delayed scaling."""
    return {name: past.max(-1) for name, past in state.amax_history.items()} if isinstance(state, AmaxHistory) else {}
