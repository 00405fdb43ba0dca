"""Learning-rate schedules: a linear warm-up, a plateau, and a decay to a floor. docs/training.md has the formulas."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from maxtext.configs.derived import phases
from maxtext.configs.schema import Optimization, Schedule


class Rates(NamedTuple):
    peak: Any
    muon_factor: Any  # The rate of Muon's matrices, over that of the other weights.

    @classmethod
    def of(cls, config: Optimization) -> "Rates":
        own = config.muon_learning_rate
        return cls(config.learning_rate, 1.0 if own is None else own / (config.learning_rate or 1))


def learning_rate_schedule(config: Schedule, peak: Any = None) -> optax.Schedule:
    """`peak` stands in for learning_rate."""
    total, warmup, decay = phases(config)
    peak = config.learning_rate if peak is None else peak
    if config.schedule_free:
        return lambda step: peak * jnp.minimum((jnp.asarray(step) + 1) / max(warmup, 1), 1)
    style = config.wsd_decay_style if config.lr_schedule_type == "wsd" else config.lr_schedule_type
    floor = config.learning_rate_final_fraction
    # MaxText reaches the floor on the schedule's last step, and stops there. The others reach it one later, and stay.
    early = config.lr_schedule_form == "maxtext"

    def schedule(step: ArrayLike) -> Array:
        t = jnp.asarray(step) + config.lr_schedule_first_step
        fraction = jnp.ones(t.shape)
        if decay:
            left = jnp.clip((total - early - t) / max(decay - early, 1), 0, 1)
            # sin^2 is the usual (1 + cos) / 2, without its loss of precision near the end.
            fraction = floor + (1 - floor) * (jnp.sin(jnp.pi / 2 * left) ** 2 if style == "cosine" else left)
        fraction = jnp.where(t < warmup, t / max(warmup, 1), fraction)
        if early and style != "constant":
            fraction = jnp.where(t < total, fraction, 0)
        return peak * fraction

    return schedule
