"""Rates by group and frozen weights, around any optimizer. Neither changes the names of its state."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import optax

from maxtext.optimizers import Optimizer
from maxtext.specs.groups import Groups

Params = dict[str, Any]


def scaling(optimizer: Optimizer, groups: Groups) -> Optimizer:
    """An update is proportional to the rate, and its decay to the weight that the optimizer is shown."""

    def update(gradients: Params, state: Any, params: Any = None) -> tuple[Params, Any]:
        shown = {name: weight * groups.decay(name) for name, weight in params.items()}
        updates, state = optimizer.transformation.update(gradients, state, shown)
        return {name: update * groups.rate(name) for name, update in updates.items()}, state

    return Optimizer(optax.GradientTransformation(optimizer.transformation.init, update))


def freezing(optimizer: Optimizer, frozen: Collection[str]) -> Optimizer:
    """The optimizer never sees the frozen weights."""
    inner = optimizer.transformation

    def trained(params: Params) -> Params:
        return {name: weight for name, weight in params.items() if name not in frozen}

    def update(gradients: Params, state: Any, params: Any = None) -> tuple[Params, Any]:
        updates, state = inner.update(trained(gradients), state, trained(params))
        return updates | {name: jnp.zeros_like(params[name]) for name in frozen}, state

    transformation = optax.GradientTransformation(lambda params: inner.init(trained(params)), update)
    if not optimizer.averages:
        return Optimizer(transformation)
    return Optimizer(transformation, lambda state, params: params | optimizer.eval_params(state, trained(params)))
