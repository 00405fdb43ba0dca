"""Keeps each expert's load in the previous step, which the balancing loss reads under load_balance_counts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from maxtext.optimizers import Optimizer, wrapping


class LoadHistory(NamedTuple):
    """Holds the counts around an optimizer's state.

    Checkpoints leave `wrapped` out of names, and histories are optional in them. So a resumed run can turn this on or
    off, and the weights are the same without it.
    """

    wrapped: Any
    load_history: dict[str, Array]  # "counts" is [routed layer, expert]: how often each was chosen. 0 before any step.


def with_load_history(optimizer: Optimizer, layers: int, experts: int) -> Optimizer:
    """Adds the counts to an optimizer's state. The step sets them, by `recorded`."""

    def init(params: Any) -> LoadHistory:
        return LoadHistory(optimizer.transformation.init(params), {"counts": jnp.zeros((layers, experts))})

    def update(gradients: Any, state: LoadHistory, params: Any = None, **step: Any) -> tuple[Any, LoadHistory]:
        updates, wrapped = optimizer.transformation.update(gradients, state.wrapped, params, **step)
        return updates, state._replace(wrapped=wrapped)

    return wrapping(optimizer, optax.GradientTransformationExtraArgs(init, update))


def counts(opt_state: Any) -> Array | None:
    """Returns the previous step's counts, or None if the state keeps none."""
    found = filter(_is_history, jax.tree.leaves(opt_state, is_leaf=_is_history))
    return next((each.load_history["counts"] for each in found), None)


def recorded(opt_state: Any, new_counts: Array) -> Any:
    """Returns the state with these counts in place of the previous ones."""

    def replaced(node: Any) -> Any:
        return node._replace(load_history={"counts": new_counts}) if _is_history(node) else node

    return jax.tree.map(replaced, opt_state, is_leaf=_is_history)


def _is_history(node: Any) -> bool:
    return isinstance(node, LoadHistory)
