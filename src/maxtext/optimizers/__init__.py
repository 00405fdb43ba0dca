"""Optimizers. `opt_type` names a file of this folder, whose `build` returns an `Optimizer`.

`build` takes the config, the schedule, and a function from weights to whether each decays. It can also ask, by name,
for `shardings`, those of the weights, and for `options`, an instance of a pydantic class `Options` in its file.
"""

import importlib
import inspect
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import NamedSharding
from pydantic import ValidationError

from maxtext.configs.schema import Optimization
from maxtext.errors import InputError, suggestion
from maxtext.optimizers.schedules import learning_rate_schedule


def _as_trained(state: Any, params: Any) -> Any:
    return params


class Optimizer(NamedTuple):
    transformation: optax.GradientTransformation
    # (state, params) to the weights that evaluation, sampling and export use.
    eval_params: Callable[[Any, Any], Any] = _as_trained

    @property
    def averages(self) -> bool:
        return self.eval_params is not _as_trained


def build(
    config: Optimization, undecayed: Collection[str], shardings: Mapping[str, NamedSharding] | None = None
) -> Optimizer:
    def decayed(params: dict[str, Any]) -> dict[str, bool]:
        return {name: name not in undecayed for name in params}

    module = importlib.import_module(f"{__name__}.{config.opt_type}")
    extras = {"shardings": shardings or {}, "options": _options(module, config)}
    asked = {name: extras[name] for name in inspect.signature(module.build).parameters if name in extras}
    optimizer = module.build(config, learning_rate_schedule(config), decayed, **asked)
    if not config.skip_step_on_spikes:
        return optimizer
    from maxtext.optimizers.spikes import skipping  # It imports this file.

    return skipping(optimizer, config.skip_step_interval, config.skip_step_scaling_factor)


def wrapping(inner: Optimizer, transformation: optax.GradientTransformation) -> Optimizer:
    """The optimizer of a transformation whose state holds that of `inner` as `wrapped`."""
    if not inner.averages:
        return Optimizer(transformation)
    return Optimizer(transformation, lambda state, params: inner.eval_params(state.wrapped, params))


def _options(module: ModuleType, config: Optimization) -> Any:
    known = module.Options.model_fields if hasattr(module, "Options") else {}
    for key in config.opt_options.keys() - known.keys():
        raise InputError(f"opt_type={config.opt_type} has no key {key}.{suggestion(key, known)}")
    try:
        return module.Options(**config.opt_options) if known else None
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, problem['loc'])) or config.opt_type}: {problem['msg']}.") from error


def global_norm(tree: Any) -> Array:
    """In float32, whatever the type of the leaves."""
    return jnp.sqrt(sum(jnp.sum(jnp.square(leaf.astype(jnp.float32))) for leaf in jax.tree.leaves(tree)))


def clipping_factor(config: Optimization, norm: Array) -> Array:
    """What a gradient of this norm is multiplied by."""
    if not config.gradient_clipping_threshold:
        return jnp.ones_like(norm)
    return jnp.minimum(1, config.gradient_clipping_threshold / (norm + config.gradient_clipping_epsilon))
