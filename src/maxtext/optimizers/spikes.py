"""Adds OLMo-core's rule to any optimizer, which skips the update of a step whose loss or gradient norm spikes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from maxtext.optimizers import Optimizer, wrapping


class History(NamedTuple):
    values: Array  # [loss or norm, step]: a ring buffer, skipped steps included.
    steps: Array
    skipped: Array  # Whether the last step was skipped.


class SpikeState(NamedTuple):
    """Holds the recent losses and norms around an optimizer's state.

    Checkpoints leave `wrapped` out of names, and `history` is optional in them. So a resumed run can turn the rule on
    or off.
    """

    wrapped: Any
    history: History


def skipping(optimizer: Optimizer, interval: int, factor: float) -> Optimizer:
    """Adds the rule to an optimizer. `update` then takes the step's `loss`, and its `norm` before clipping."""

    def init(params: Any) -> SpikeState:
        history = History(jnp.zeros((2, interval)), jnp.zeros((), jnp.int32), jnp.zeros((), bool))
        return SpikeState(optimizer.transformation.init(params), history)

    def update(gradients: Any, state: SpikeState, params: Any = None, **step: Any) -> tuple[Any, SpikeState]:
        past, now = state.history, jnp.stack([step["loss"], step["norm"]])
        filled = jnp.arange(interval) < past.steps
        limit = past.values.mean(1, where=filled) + factor * past.values.std(1, ddof=1, where=filled)
        skip = (past.steps + 1 >= interval // 2) & (past.steps >= 2) & (now > limit).any()

        updates, wrapped = optimizer.transformation.update(gradients, state.wrapped, params)
        wrapped = undone(skip, wrapped, state.wrapped)
        history = History(past.values.at[:, past.steps % interval].set(now), past.steps + 1, skip)
        return jax.tree.map(lambda update: jnp.where(skip, 0, update), updates), SpikeState(wrapped, history)

    return wrapping(optimizer, optax.GradientTransformationExtraArgs(init, update))


def undone(skip: Array, after: Any, before: Any) -> Any:
    """Returns the state `after` a step, or if that is skipped, the state `before` it with the schedule moved on."""
    return jax.tree.map(
        lambda new, old: new if is_clock(new) else jnp.where(skip, old, new), after, before, is_leaf=is_clock
    )


def is_clock(state: Any) -> bool:
    """Returns whether this is a schedule's step count, which advances in a skipped step, as the data does."""
    return isinstance(state, optax.ScaleByScheduleState)
