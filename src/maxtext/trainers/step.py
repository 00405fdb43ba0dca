"""The training and evaluation steps, as pure functions. Their batches are [micro-batch, sequence, ...]."""

import operator
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from maxtext.configs.schema import Optimization
from maxtext.data.batch import Batch
from maxtext.kernels.in_place_scan import with_scans_in_place
from maxtext.layers.moe.balancing import expert_counts
from maxtext.metrics.report import AUX, HEALTH
from maxtext.models.activations import ACTIVATIONS
from maxtext.models.aux import Aux
from maxtext.models.transformer import Transformer, partitioned_params, stack_layers, unstack_layers
from maxtext.models.weights import Params, bind, declared
from maxtext.optimizers import Optimizer, amax_history, clipping_factor, ema, load_history, rounding, spikes
from maxtext.optimizers.schedules import learning_rate_schedule
from maxtext.parallel.rules import vmap_over
from maxtext.runtime import cores
from maxtext.specs import lora
from maxtext.specs.names import ROUTER_BIAS
from maxtext.trainers.health import health, squares
from maxtext.trainers.objectives.loss import Prediction, StepLoss, Sums
from maxtext.trainers.state import TrainState

MicroBatchFunction = Callable[[Params, Any], tuple[Any, Any]]


def train_step(
    model: Transformer,
    loss: StepLoss,
    optimizer: Optimizer,
    config: Optimization,
    state: TrainState,
    batch: Batch,
    key: Array,
    frozen: Collection[str] = (),
    peak_rate: Array | None = None,
) -> tuple[TrainState, Sums]:
    """Updates the weights from one batch. `peak_rate` is the optimizer's learning rate, if not the config's."""
    recent = amax_history.recent(state.opt_state)
    if (previous_counts := load_history.counts(state.opt_state)) is not None:
        loss = replace(loss, previous_counts=previous_counts)
    gradients, stats, aux = summed_gradients(model, loss, state.params | recent, batch, key)
    extras: dict[str, Any] = {"amax": {name: gradients.pop(name) for name in recent}} if recent else {}
    totals = loss.totals(batch)
    divisor = scale = totals.divisor
    if config.grad_dtype == "bfloat16":  # XLA may skip a cast there and back, but not this.
        gradients = {name: jax.lax.reduce_precision(x / divisor, 8, 7) for name, x in gradients.items()}
        scale = jnp.ones_like(divisor)
    # A gradient that is in no norm and no update is never computed.
    measured = {name: x for name, x in gradients.items() if config.clip_frozen_gradients or name not in frozen}
    gradient_squares = squares(measured)
    norm = jnp.sqrt(gradient_squares.sum()) / scale
    clipping = clipping_factor(config, norm)
    gradients = jax.tree.map(lambda gradient: gradient * (clipping / scale), gradients)

    if config.skip_step_on_spikes:
        extras |= {"loss": stats["cross_entropy"] / divisor, "norm": norm}
    # Schedule-free AdamW keeps its rounding errors in its state instead.
    stochastic = model.spec.weight_dtype == "bfloat16" and config.param_update_stochastic_rounding
    stochastic &= not config.schedule_free
    before = rounding.widened(state) if stochastic else state
    with jax.named_scope("<optimizer>"):
        updates, opt_state = optimizer.transformation.update(gradients, before.opt_state, before.params, **extras)
    if config.skip_step_on_spikes:
        stats["skipped"] = optax.tree.get(opt_state, "skipped").astype(jnp.float32)
    params = optax.apply_updates(before.params, updates)
    skipped = stats.get("skipped", 0)
    for one in aux.values():
        params |= one.reduction.new_weights(one.values, one.layers, totals, before.params, params, skipped)
    if stochastic:
        params, opt_state = rounding.rounded_like((params, opt_state), (state.params, state.opt_state), key)
    of_parts = {name: one for name, one in aux.items() if name != ACTIVATIONS}
    stats[AUX] = {name: replace(x, values=x.reduction.summary(x.values, totals)) for name, x in of_parts.items()}
    if previous_counts is not None:
        opt_state = load_history.recorded(opt_state, expert_counts(aux))
    if loss.skips_empty:  # Momentum and weight decay would move the weights, and a loss of 0 widen the spikes' limit.
        params, opt_state = spikes.undone(~batch.loss_mask.any(), (params, opt_state), (state.params, state.opt_state))
    # A gradient that is not finite ends the run. The weights stay, so that one which was the cause can be named.
    params = spikes.undone(~jnp.isfinite(norm), params, state.params)
    params |= {name: state.params[name] for name in frozen}
    if config.ema_decay:
        opt_state = ema.moved(opt_state, params, config.ema_decay)
    # Gradients are float32, and would otherwise widen the moments of bfloat16 weights.
    opt_state = jax.tree.map(lambda new, old: new.astype(old.dtype), opt_state, state.opt_state)
    stats[HEALTH] = health(measured, gradient_squares / scale**2, state.params, params, aux, totals)
    stats |= {
        "divisor": divisor,
        "masked_sequences": (batch.padding_mask.any(-1) & ~batch.loss_mask.any(-1)).mean(),
        "raw_grad_norm": norm,
        "grad_norm": norm * clipping,
        "param_norm": jnp.sqrt(stats[HEALTH].weight_squares.sum()),
        "learning_rate": learning_rate_schedule(config, peak_rate)(state.step),
    }
    return TrainState(state.step + 1, params, opt_state), stats


def eval_step(model: Transformer, optimizer: Optimizer, state: TrainState, batch: Batch) -> Sums:
    def one_micro_batch(params: Params, batch: Batch) -> tuple[Sums, None]:
        _, sums = Prediction(bind(model, params), batch).next_token_loss(batch, z_weight=0.0)
        return sums | {"divisor": batch.share.sum()}, None

    return over_micro_batches(one_micro_batch, model)(eval_params(optimizer, state), batch)[0]


def eval_params(optimizer: Optimizer, state: TrainState) -> Params:
    """Returns the weights to evaluate. Only ema_decay averages the routers' bias, which is not the optimizer's."""
    bias = {name: x for name, x in state.params.items() if name == ROUTER_BIAS and not ema.holds(state.opt_state)}
    return optimizer.eval_params(state.opt_state, state.params) | bias


def summed_gradients(
    model: Transformer, loss: StepLoss, params: Params, batch: Batch, key: Array
) -> tuple[Params, Sums, Aux]:
    """Returns the float32 gradient of the loss times its divisor, the loss's sums, and each sequence's statistics."""
    totals, (scalar_fields, fields) = loss.totals(batch), loss.fields(batch)
    # A sequence's key comes from its number in the global batch, so it is the same on any mesh.
    numbers = jnp.arange(batch.share.size).reshape(batch.share.shape)

    def accumulate(model: Transformer, inputs: Any) -> tuple[tuple[Params, Sums], Aux]:
        def one_micro_batch(params: Params, inputs: Any) -> tuple[tuple[Params, Sums], Aux]:
            batch, numbers, fields = inputs
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
            fields = [scalars | arrays for scalars, arrays in zip(scalar_fields, fields, strict=True)]
            gradient = jax.grad(lambda own: loss(bind(model, params | own), batch, keys, fields, totals), has_aux=True)
            if model.target.tuning.platform == "gpu":
                gradient = with_scans_in_place(gradient)
            gradients, (sums, aux) = gradient(_differentiated(model, params))
            return (jax.tree.map(lambda gradient: gradient.astype(jnp.float32), gradients), sums), aux

        arranged, as_stored = _arranged(model, params)
        (gradients, sums), aux = over_micro_batches(one_micro_batch, model)(arranged, inputs)
        return (as_stored(gradients), sums), aux

    summing = _by_data_replica if model.target.tuning.sums_replicas_once else operator.call
    (gradients, sums), aux = summing(accumulate, model, (batch, numbers, fields))
    # [micro-batch, layer, sequence, n] becomes [layer, micro-batch * sequence, n].
    return gradients, sums, jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3), aux)


def _differentiated(model: Transformer, params: Params) -> Params:
    """Returns the weights that have a gradient, which are all but those that LoRA freezes."""
    frozen = lora.frozen(model.spec)
    return {name: weight for name, weight in params.items() if name not in frozen}


def _arranged(model: Transformer, params: Params) -> tuple[Params, Callable[[Params], Params]]:
    """Returns the weights in the form that micro-batches use, and a function that gives gradients the stored form."""
    if model.target.tuning.pipeline:
        partition = partial(partitioned_params, model)
        shapes = {
            name: jax.ShapeDtypeStruct(x.shape, jnp.float32) for name, x in _differentiated(model, params).items()
        }
        transposed = jax.linear_transpose(partition, shapes)
        return partition(params), lambda gradients: transposed(gradients)[0]
    if model.target.tuning.scan_layers:
        return params, stack_layers
    return params | unstack_layers(_differentiated(model, params)), stack_layers  # LoRA's base weights are not copied.


def _by_data_replica(accumulate: Callable[..., Any], model: Transformer, inputs: Any) -> Any:
    """Has each replica on the data axis add up its own micro-batches first, so that gradients cross that axis once."""
    rules, weights = model.target.rules, declared(model)
    inner, count = rules.within("data"), rules.size(("data",))

    def on_replica(inputs: Any) -> Any:
        (gradients, sums), aux = accumulate(Transformer(model.spec, replace(model.target, rules=inner)), inputs)
        stored = {name: inner.weight(name, x.shape, x.logical_axes).spec for name, x in weights.items()}
        return ({name: inner.place(x, *stored[name]) for name, x in gradients.items()}, sums), aux

    def split(x: Array) -> Array:
        return rules.place(x.reshape(len(x), count, -1, *x.shape[2:]), None, "data", inner.batch)

    summed, aux = vmap_over("data", on_replica, 1)(jax.tree.map(split, inputs))
    # [replica, micro-batch, layer, sequence, n] becomes [micro-batch, layer, replica * sequence, n].
    aux = jax.tree.map(lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, 2), 2, 4), aux)
    return jax.tree.map(lambda x: x.sum(0), summed), aux


def over_micro_batches(function: MicroBatchFunction, model: Transformer) -> MicroBatchFunction:
    """Maps `function` over micro-batches, adding up its first results and stacking its second."""
    in_turn = partial(_in_turn, function)
    return cores.map_over_cores(in_turn, model.target.cores) if model.target.cores else in_turn


def _in_turn(function: MicroBatchFunction, params: Params, inputs: Any) -> tuple[Any, Any]:
    function = jax.jit(function, inline=True)  # Traced once, for both its shapes and the loop.
    first = jax.tree.map(lambda array: array[0], inputs)
    if len(jax.tree.leaves(inputs)[0]) == 1:
        summed, kept = function(params, first)
        return summed, jax.tree.map(lambda array: array[None], kept)

    def add(total: Any, micro_batch: Any) -> tuple[Any, Any]:
        # The barrier keeps XLA from hoisting the cast and gathered weights of every layer out of the loop.
        summed, kept = function(*jax.lax.optimization_barrier((params, micro_batch)))
        return jax.tree.map_with_path(merged, total, summed), kept

    def merged(path: Any, total: Array, part: Array) -> Array:
        """Adds gradients, but takes the maximum of the amax that delayed scaling gives in place of one."""
        return jnp.maximum(total, part) if ".amax" in jax.tree_util.keystr(path) else total + part

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, jax.eval_shape(function, params, first)[0]), inputs)
