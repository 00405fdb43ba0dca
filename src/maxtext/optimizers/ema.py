"""An exponential moving average of the weights, for evaluation and export. It lives in the optimizer's state."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from maxtext.optimizers import Optimizer


class Averaged(NamedTuple):
    """Checkpoints leave `wrapped` out of names, and need no history. So a resumed run can turn it on or off."""

    wrapped: Any
    ema_history: dict[str, Array]  # In float32, as a small share of a difference would round away in bfloat16.


def averaging(optimizer: Optimizer, frozen: Collection[str]) -> Optimizer:
    """The step calls `moved` once the weights are final, as more than the optimizer changes them."""

    def init(params: Any) -> Averaged:
        # A copy: a state that holds one buffer twice cannot be donated.
        first = {name: jnp.array(x, jnp.float32, copy=True) for name, x in params.items() if name not in frozen}
        return Averaged(optimizer.transformation.init(params), first)

    def update(gradients: Any, state: Averaged, params: Any = None, **step: Any) -> tuple[Any, Averaged]:
        updates, wrapped = optimizer.transformation.update(gradients, state.wrapped, params, **step)
        return updates, state._replace(wrapped=wrapped)

    def eval_params(state: Averaged, params: Any) -> Any:
        return params | {name: x.astype(params[name].dtype) for name, x in state.ema_history.items()}

    return Optimizer(optax.GradientTransformationExtraArgs(init, update), eval_params)


def moved(opt_state: Any, params: Mapping[str, Array], decay: float) -> Any:
    """The state after the average has taken in these weights. With a decay of 0, it starts again from them."""

    def move(node: Any) -> Any:
        if not isinstance(node, Averaged):
            return node
        past = node.ema_history
        return node._replace(ema_history={x: past[x] + (1 - decay) * (params[x] - past[x]) for x in past})

    return jax.tree.map(move, opt_state, is_leaf=_is_average)


def holds(opt_state: Any) -> bool:
    return any(map(_is_average, jax.tree.leaves(opt_state, is_leaf=_is_average)))


def _is_average(node: Any) -> bool:
    return isinstance(node, Averaged)
