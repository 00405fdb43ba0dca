"""Builds the optimizer. `opt_type` names a registered function that returns an `Optimizer` or an optax transformation.

It takes the config, the schedule, and a function from weights to whether each decays. It can also ask, by name, for
`shardings`, those of the weights, for `options`, the values of its own keys, and for `groups`, to apply each weight's
factors itself.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import NamedSharding

from maxtext import registry
from maxtext.configs.schema import Optimization
from maxtext.errors import InputError
from maxtext.optimizers.schedules import Rates, learning_rate_schedule
from maxtext.specs.groups import Groups


def _as_trained(state: Any, params: Any) -> Any:
    return params


class Optimizer(NamedTuple):
    """Pairs an optax transformation with the function that gives the weights to evaluate."""

    transformation: optax.GradientTransformation
    # (state, params) to the weights that evaluation, sampling and export use.
    eval_params: Callable[[Any, Any], Any] = _as_trained

    @property
    def averages(self) -> bool:
        return self.eval_params is not _as_trained


def build(
    config: Optimization,
    undecayed: Collection[str],
    shardings: Mapping[str, NamedSharding] | None = None,
    groups: Groups | None = None,
    rates: Rates | None = None,
) -> Optimizer:
    """Builds the optimizer with its wrappers. `rates` replace the config's, and can be traced to share one step."""
    from maxtext.optimizers import ema, spikes  # They import this file.
    from maxtext.optimizers.groups import freezing, scaling

    groups, rates = groups or Groups(), rates or Rates.of(config)

    def decayed(params: dict[str, Any]) -> dict[str, bool]:
        return {name: name not in undecayed for name in params}

    kind = registry.get("optimizer", config.opt_type, config.plugins)
    extras = {"shardings": shardings or {}, "options": kind.parsed(config.opt_options), "groups": groups}
    optimizer = kind.call(config, learning_rate_schedule(config, rates.peak), decayed, rates=rates, **extras)
    if isinstance(optimizer, optax.GradientTransformation):
        optimizer = Optimizer(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise registry.fault(kind.thing, "it must return an optax transformation, or an Optimizer")
    if kind.module:
        optimizer = optimizer._replace(transformation=_checked(optimizer.transformation, kind))
    if optimizer.averages and config.ema_decay:
        raise InputError(f"ema_decay: {kind} has an average of its own. Remove one.")
    if groups.rates and "groups" not in inspect.signature(kind.thing).parameters:
        if optimizer.averages:
            raise InputError(f"learning_rate_multipliers: {kind} keeps weights of its own, so it must take `groups`.")
        optimizer = scaling(optimizer, groups)
    if groups.frozen:
        optimizer = freezing(optimizer, groups.frozen)
    if config.skip_step_on_spikes:
        optimizer = spikes.skipping(optimizer, config.skip_step_interval, config.skip_step_scaling_factor)
    return ema.averaging(optimizer, groups.frozen) if config.ema_decay else optimizer


def wrapping(inner: Optimizer, transformation: optax.GradientTransformation) -> Optimizer:
    """Returns the optimizer for a transformation whose state holds that of `inner` in its field `wrapped`."""
    if not inner.averages:
        return Optimizer(transformation)
    return Optimizer(transformation, lambda state, params: inner.eval_params(state.wrapped, params))


def _checked(inner: optax.GradientTransformation, kind: registry.Kind) -> optax.GradientTransformation:
    """Wraps a plug-in's transformation, so that an update of the wrong shapes is reported by name."""

    def update(gradients: Any, state: Any, *arguments: Any, **named: Any) -> Any:
        result = inner.update(gradients, state, *arguments, **named)
        if jax.tree.map(jnp.shape, result) != jax.tree.map(jnp.shape, (gradients, state)):
            raise registry.fault(kind.thing, "its update must give (updates, state), in the shapes that it was given")
        return result

    return type(inner)(inner.init, update)


def clipping_factor(config: Optimization, norm: Array) -> Array:
    """Returns the factor that clips a gradient of this norm."""
    if not config.gradient_clipping_threshold:
        return jnp.ones_like(norm)
    return jnp.minimum(1, config.gradient_clipping_threshold / (norm + config.gradient_clipping_epsilon))
