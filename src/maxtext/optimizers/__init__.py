"""Optimizers. `opt_type` names a file of this folder, whose `build` returns an `Optimizer`."""

import importlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from maxtext.configs.schema import Optimization
from maxtext.optimizers.schedules import learning_rate_schedule


class Optimizer(NamedTuple):
    transformation: optax.GradientTransformation
    # (state, params) to the weights that evaluation and sampling use. Checkpoints keep the training weights.
    eval_params: Callable[[Any, Any], Any] = lambda state, params: params


def build(config: Optimization, undecayed: Collection[str]) -> Optimizer:
    def decayed(params: dict[str, Any]) -> dict[str, bool]:
        return {name: name not in undecayed for name in params}

    module = importlib.import_module(f"{__name__}.{config.opt_type}")
    return module.build(config, learning_rate_schedule(config), decayed)


def global_norm(tree: Any) -> Array:
    """In float32, whatever the type of the leaves."""
    return jnp.sqrt(sum(jnp.sum(jnp.square(leaf.astype(jnp.float32))) for leaf in jax.tree.leaves(tree)))


def clipping_factor(config: Optimization, norm: Array) -> Array:
    """What a gradient of this norm is multiplied by."""
    if not config.gradient_clipping_threshold:
        return jnp.ones_like(norm)
    return jnp.minimum(1, config.gradient_clipping_threshold / (norm + config.gradient_clipping_epsilon))
