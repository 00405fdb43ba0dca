"""The training and evaluation steps, as pure functions. Their batches are [pass, row, token]."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from maxtext.configs.schema import Optimization
from maxtext.data.batch import Batch
from maxtext.models.transformer import Transformer, stack_layers, unstack_layers
from maxtext.models.weights import Params, bind
from maxtext.optimizers import Optimizer, clipping_factor, global_norm
from maxtext.optimizers.schedules import learning_rate_schedule
from maxtext.trainers.loss import Sums, loss_sums
from maxtext.trainers.state import TrainState


def train_step(
    model: Transformer, optimizer: Optimizer, config: Optimization, state: TrainState, batch: Batch
) -> tuple[TrainState, Sums]:
    gradients, sums = summed_gradients(model, config.z_loss_multiplier, state.params, batch)
    tokens = jnp.maximum(sums["tokens"], 1)
    norm = global_norm(gradients) / tokens
    clipping = clipping_factor(config, norm)
    gradients = jax.tree.map(lambda gradient: gradient * (clipping / tokens), gradients)

    updates, opt_state = optimizer.transformation.update(gradients, state.opt_state, state.params)
    params = optax.apply_updates(state.params, updates)
    # Gradients are float32, and would otherwise widen the moments of bfloat16 weights.
    opt_state = jax.tree.map(lambda new, old: new.astype(old.dtype), opt_state, state.opt_state)
    stats = sums | {
        "raw_grad_norm": norm,
        "grad_norm": norm * clipping,
        "param_norm": global_norm(params),
        "learning_rate": learning_rate_schedule(config)(state.step),
    }
    return TrainState(state.step + 1, params, opt_state), stats


def eval_step(model: Transformer, optimizer: Optimizer, state: TrainState, batch: Batch) -> Sums:
    params = optimizer.eval_params(state.opt_state, state.params)
    return _sum_over_passes(lambda params, rows: loss_sums(bind(model, params), rows, 0.0)[1], params, batch)


def summed_gradients(model: Transformer, z_weight: float, params: Params, batch: Batch) -> tuple[Params, Sums]:
    """The float32 gradient of the objective summed over all tokens."""

    def one_pass(params: Params, rows: Batch) -> tuple[Params, Sums]:
        gradients, sums = jax.grad(lambda params: loss_sums(bind(model, params), rows, z_weight), has_aux=True)(params)
        return jax.tree.map(lambda gradient: gradient.astype(jnp.float32), gradients), sums

    if model.target.tuning.scan_layers:
        return _sum_over_passes(one_pass, params, batch)
    gradients, sums = _sum_over_passes(one_pass, unstack_layers(params), batch)
    return stack_layers(gradients), sums


def _sum_over_passes(function: Callable[[Params, Batch], Any], params: Params, batch: Batch) -> Any:
    function = jax.jit(function, inline=True)  # Traced once, for both its shapes and the loop.
    first = jax.tree.map(lambda array: array[0], batch)
    if len(batch.inputs) == 1:
        return function(params, first)

    def add(total: Any, rows: Batch) -> tuple[Any, None]:
        # The barrier keeps XLA from hoisting the cast and gathered weights of every layer out of the loop.
        return jax.tree.map(jnp.add, total, function(*jax.lax.optimization_barrier((params, rows)))), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, params, first))
    return jax.lax.scan(add, zeros, batch)[0]
