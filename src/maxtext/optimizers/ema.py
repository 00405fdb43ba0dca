"""Keeps an exponential moving average of the weights in the optimizer's state, for evaluation and export.

It has Adam's bias correction, so the weights from before its first step have no share in it. What is stored is the
corrected average, which a reader can use as it is.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from maxtext.optimizers import Optimizer


class Averaged(NamedTuple):
    """Holds the average around an optimizer's state.

    Checkpoints leave `wrapped` out of names, and histories are optional in them. So a resumed run can turn the average
    on or off.
    """

    wrapped: Any
    ema_history: dict[str, Array]  # In float32, as a small share of a difference would round away in bfloat16.
    # The product of the decays so far. It is restored as 0 from an average that was saved without it, and such an
    # average therefore goes on with no correction, as it began.
    ema_discount_history: dict[str, Array]


def averaging(optimizer: Optimizer, frozen: Collection[str]) -> Optimizer:
    """Adds the average to an optimizer. The step updates it last, as more than the optimizer changes weights."""

    def init(params: Any) -> Averaged:
        return _new_average(optimizer.transformation.init(params), {x: params[x] for x in params if x not in frozen})

    def update(gradients: Any, state: Averaged, params: Any = None, **step: Any) -> tuple[Any, Averaged]:
        updates, wrapped = optimizer.transformation.update(gradients, state.wrapped, params, **step)
        return updates, state._replace(wrapped=wrapped)

    def eval_params(state: Averaged, params: Any) -> Any:
        return params | {name: x.astype(params[name].dtype) for name, x in state.ema_history.items()}

    return Optimizer(optax.GradientTransformationExtraArgs(init, update), eval_params)


def moved(opt_state: Any, params: Mapping[str, Array], decay: float) -> Any:
    """Returns the state after the average has taken in these weights."""

    def move(state: Averaged) -> Averaged:
        discount = state.ema_discount_history["product"]
        # The divisor is 1 - decay * discount, in a form that loses no digits when both are near 1.
        rate = (1 - decay) / ((1 - discount) + (1 - decay) * discount)
        average = {name: past + rate * (params[name] - past) for name, past in state.ema_history.items()}
        return Averaged(state.wrapped, average, {"product": decay * discount})

    return _map_averages(move, opt_state)


def restarted(opt_state: Any, params: Mapping[str, Array]) -> Any:
    """Returns the state with a new average, which equals these weights until its first step."""

    def restart(state: Averaged) -> Averaged:
        replicas = state.ema_discount_history["product"].shape
        return _new_average(state.wrapped, {name: params[name] for name in state.ema_history}, replicas)

    return _map_averages(restart, opt_state)


def holds(opt_state: Any) -> bool:
    """Returns whether an optimizer's state has a moving average."""
    return any(map(_is_average, jax.tree.leaves(opt_state, is_leaf=_is_average)))


def _new_average(wrapped: Any, params: Mapping[str, Array], replicas: tuple[int, ...] = ()) -> Averaged:
    # A copy: a state that holds one buffer twice cannot be donated.
    first = {name: jnp.array(x, jnp.float32, copy=True) for name, x in params.items()}
    return Averaged(wrapped, first, {"product": jnp.ones(replicas, jnp.float32)})


def _map_averages(change: Callable[[Averaged], Averaged], opt_state: Any) -> Any:
    return jax.tree.map(lambda node: change(node) if _is_average(node) else node, opt_state, is_leaf=_is_average)


def _is_average(node: Any) -> bool:
    return isinstance(node, Averaged)
