"""OLMo-core's rule for skipping the update of a step whose loss or gradient norm stands out, around any optimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from maxtext.optimizers import Optimizer, wrapping


class History(NamedTuple):
    values: Array  # [loss or norm, step]: a ring, skipped steps included.
    steps: Array
    skipped: Array  # Whether the last step was.


class Watched(NamedTuple):
    """Checkpoints leave `wrapped` out of names, and need no `history`. So a resumed run can turn the rule on or off."""

    wrapped: Any
    history: History


def skipping(optimizer: Optimizer, interval: int, factor: float) -> Optimizer:
    """Its `update` takes the step's `loss` and its `norm` before clipping."""

    def init(params: Any) -> Watched:
        history = History(jnp.zeros((2, interval)), jnp.zeros((), jnp.int32), jnp.zeros((), bool))
        return Watched(optimizer.transformation.init(params), history)

    def update(gradients: Any, state: Watched, params: Any = None, **step: Any) -> tuple[Any, Watched]:
        past, now = state.history, jnp.stack([step["loss"], step["norm"]])
        filled = jnp.arange(interval) < past.steps
        limit = past.values.mean(1, where=filled) + factor * past.values.std(1, ddof=1, where=filled)
        skip = (past.steps + 1 >= interval // 2) & (past.steps >= 2) & (now > limit).any()

        updates, wrapped = optimizer.transformation.update(gradients, state.wrapped, params)
        wrapped = undone(skip, wrapped, state.wrapped)
        history = History(past.values.at[:, past.steps % interval].set(now), past.steps + 1, skip)
        return jax.tree.map(lambda update: jnp.where(skip, 0, update), updates), Watched(wrapped, history)

    return wrapping(optimizer, optax.GradientTransformationExtraArgs(init, update))


def undone(skip: Array, after: Any, before: Any) -> Any:
    """Returns the state `after` a step, or if that is skipped, the state `before` it with the schedule moved on."""
    return jax.tree.map(
        lambda new, old: new if is_clock(new) else jnp.where(skip, old, new), after, before, is_leaf=is_clock
    )


def is_clock(state: Any) -> bool:
    """The schedule moves on in a skipped step, as the data does."""
    return isinstance(state, optax.ScaleByScheduleState)
