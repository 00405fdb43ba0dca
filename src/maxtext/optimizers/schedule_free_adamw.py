"""Builds schedule-free AdamW (arXiv 2405.15682), as the schedulefree package computes it.

Steps move z, and x is a running average of z. The training weights are y = b1 x + (1 - b1) z, so x needs no memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from maxtext.configs.schema import Optimization
from maxtext.optimizers import Optimizer
from maxtext.optimizers.schedules import Rates
from maxtext.specs.groups import Groups


class State(NamedTuple):
    clock: optax.ScaleByScheduleState  # Counts skipped steps too.
    steps: Array
    total_weight: Array
    z: Any  # Like `nu`, float32 whatever the weights' type.
    nu: Any
    # What rounding took from narrow weights. Without it y would stall while z moved on, and x would run away.
    remainder: Any


def build(
    config: Optimization,
    schedule: optax.Schedule,
    decayed: Callable[[Any], Any],
    groups: Groups | None = None,
    rates: Rates | None = None,
) -> Optimizer:
    b1, b2, peak = config.adam_b1, config.adam_b2, (rates or Rates.of(config)).peak
    factors = groups or Groups()
    algoperf = config.schedule_free_variant == "algoperf"

    def average(y: Array, z: Array) -> Array:
        return y + (1 - b1) / b1 * (y - z)

    def init(params: Any) -> State:
        # A copy: a state that holds one buffer twice cannot be donated.
        z = jax.tree.map(lambda weight: jnp.array(weight, jnp.float32, copy=True), params)
        clock = optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))
        narrow = any(weight.dtype != jnp.float32 for weight in jax.tree.leaves(params))
        remainder = optax.tree.zeros_like(z) if narrow else None
        return State(clock, jnp.zeros((), jnp.int32), jnp.zeros(()), z, optax.tree.zeros_like(z), remainder)

    def exact(params: Any, state: State) -> Any:
        return params if state.remainder is None else optax.tree.add(params, state.remainder)

    def update(gradients: Any, state: State, params: Any = None) -> tuple[Any, State]:
        count, rate = state.steps + 1, schedule(state.clock.count)
        # The rate never falls, so it is its own running maximum. Only the ratio of the weights matters.
        relative_rate = rate / jnp.where(peak > 0, peak, 1)
        weight = count**config.schedule_free_r * relative_rate**config.schedule_free_weight_lr_power
        total = state.total_weight + weight
        share = jnp.where(total > 0, weight / total, 0)
        correction = 1 - b2**count
        nu = jax.tree.map(lambda nu, gradient: b2 * nu + (1 - b2) * gradient**2, state.nu, gradients)

        def step_of_z(path: Any, gradient: Array, nu: Array, y: Array, z: Array, decays: bool) -> Array:
            name = jax.tree_util.keystr(path, simple=True)
            decay, own_rate = config.adam_weight_decay * decays * factors.decay(name), rate * factors.rate(name)
            root = jnp.sqrt((nu if algoperf else nu / correction) + config.adam_eps_root)
            direction = gradient / (root + config.adam_eps) + decay * (average(y, z) if algoperf else y)
            return -own_rate * direction * (jnp.sqrt(correction) if algoperf else 1)

        ys, remainder = exact(params, state), None
        steps = jax.tree.map_with_path(step_of_z, gradients, nu, ys, state.z, decayed(params))
        updates = jax.tree.map(lambda y, z, dz: share * (z - y) + (b1 * share + 1 - b1) * dz, ys, state.z, steps)
        if state.remainder is not None:
            wanted = optax.tree.add(ys, updates)
            stored = jax.tree.map(_rounded_like, wanted, params)
            updates, remainder = optax.tree.sub(stored, params), optax.tree.sub(wanted, stored)
        clock = optax.ScaleByScheduleState(state.clock.count + 1)
        return updates, State(clock, count, total, optax.tree.add(state.z, steps), nu, remainder)

    def eval_params(state: State, params: Any) -> Any:
        return jax.tree.map(lambda y, z, like: average(y, z).astype(like.dtype), exact(params, state), state.z, params)

    return Optimizer(optax.GradientTransformation(init, update), eval_params)


def _rounded_like(x: Array, like: Array) -> Array:
    """Rounds to the precision of `like` but stays in float32, as XLA may drop a cast there and back."""
    return jax.lax.reduce_precision(x, jnp.finfo(like.dtype).nexp, jnp.finfo(like.dtype).nmant)
