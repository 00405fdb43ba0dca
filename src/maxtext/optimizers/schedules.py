"""Builds the learning rate schedule, and defines the built-in ones. docs/training.md has their formulas.

`lr_schedule_type` names a registered function that takes the config, and returns a function from the step to a factor
on the peak rate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from maxtext import registry
from maxtext.configs.derived import pace, phases, steps_after_warmup, wsd_decay_steps
from maxtext.configs.schema import Optimization, Schedule

Factor = Callable[[Array], Array]


class Rates(NamedTuple):
    """Holds the peak learning rates, which a compiled step can take as runtime hyperparameters."""

    peak: Any
    muon_factor: Any  # The rate of Muon's matrices, over that of the other weights.

    @classmethod
    def of(cls, config: Optimization) -> "Rates":
        own = config.muon_learning_rate
        return cls(config.learning_rate, 1.0 if own is None else own / (config.learning_rate or 1))


def learning_rate_schedule(config: Optimization, peak: Any = None) -> optax.Schedule:
    """Returns the function from a step to its learning rate. `peak`, which may be traced, replaces learning_rate."""
    peak = config.learning_rate if peak is None else peak
    if config.schedule_free:
        warmup = phases(config).warmup
        return lambda step: peak * jnp.minimum((_place(config, step) + 1) / max(warmup, 1), 1)

    kind = registry.get("schedule", config.lr_schedule_type, config.plugins)
    factor_at = kind.call(config, options=kind.parsed(config.plugin_options))
    if not callable(factor_at):
        raise registry.fault(kind.thing, "it must return a function from the step to a factor on the peak rate")

    def schedule(step: ArrayLike) -> Array:
        t = _place(config, step) + config.lr_schedule_first_step
        with registry.plugin_errors():
            factor = factor_at(t)
        is_numeric = isinstance(factor, Array | np.ndarray | np.number | int | float)
        if not is_numeric or jnp.shape(factor) not in ((), t.shape):
            raise registry.fault(kind.thing, "the function that it returns must give one number for a step")
        return peak * jnp.asarray(factor, float)

    return schedule


def cosine(config: Schedule) -> Factor:
    """Warms up, and then decays along half a cosine over the rest of the schedule."""
    return _decaying(config, steps_after_warmup(config), "cosine")


def linear(config: Schedule) -> Factor:
    """Warms up, and then decays along a straight line over the rest of the schedule."""
    return _decaying(config, steps_after_warmup(config), "linear")


def wsd(config: Schedule) -> Factor:
    """Warms up, stays at the peak, and decays over the last steps in the shape of wsd_decay_style."""
    return _decaying(config, wsd_decay_steps(config), config.wsd_decay_style)


def constant(config: Schedule) -> Factor:
    """Warms up, and then stays at the peak."""
    warmup = phases(config).warmup
    return lambda t: _with_warmup(t, warmup, jnp.ones(t.shape))


def _place(config: Schedule, step: ArrayLike) -> Array:
    """Returns the step of the schedule at which a step of the run begins."""
    if not config.lr_schedule_pace:
        return jnp.asarray(step)
    first, place, rate = pace(config)
    since = jnp.asarray(step) - first
    return jnp.maximum(place + jnp.where(since > 0, jnp.floor(since * rate).astype(int), since), 0)


def _decaying(config: Schedule, decay: int, shape: str) -> Factor:
    """Returns a schedule that warms up, and falls to learning_rate_final_fraction over its last `decay` steps."""
    total, warmup, _ = phases(config)
    floor = config.learning_rate_final_fraction
    # MaxText reaches the floor on the schedule's last step, and is 0 after it. Others reach it one later, and stay.
    as_maxtext = config.lr_schedule_form == "maxtext"
    early = 1 if as_maxtext else 0

    def factor_at(t: Array) -> Array:
        factor = jnp.ones(t.shape)
        if decay:
            left = jnp.clip((total - early - t) / max(decay - early, 1), 0, 1)
            # sin^2 is the usual (1 + cos) / 2, without its loss of precision near the end.
            factor = floor + (1 - floor) * (jnp.sin(jnp.pi / 2 * left) ** 2 if shape == "cosine" else left)
        factor = _with_warmup(t, warmup, factor)
        return jnp.where(t < total, factor, 0) if as_maxtext else factor

    return factor_at


def _with_warmup(t: Array, warmup: int, factor: Array) -> Array:
    return jnp.where(t < warmup, t / max(warmup, 1), factor)
