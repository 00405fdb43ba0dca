"""Adds per-group learning rates and frozen weights to any optimizer, without renaming its state's arrays."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import optax

from maxtext.optimizers import Optimizer
from maxtext.specs.groups import Groups

Params = dict[str, Any]


def scaling(optimizer: Optimizer, groups: Groups) -> Optimizer:
    """Applies each group's factors by scaling the updates, and the weights from which decay is computed."""

    def update(gradients: Params, state: Any, params: Any = None) -> tuple[Params, Any]:
        shown = {name: weight * groups.decay(name) for name, weight in params.items()}
        updates, state = optimizer.transformation.update(gradients, state, shown)
        return {name: update * groups.rate(name) for name, update in updates.items()}, state

    return Optimizer(optax.GradientTransformation(optimizer.transformation.init, update))


def freezing(optimizer: Optimizer, frozen: Collection[str]) -> Optimizer:
    """Hides the frozen weights from an optimizer, and gives them updates of zero."""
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
