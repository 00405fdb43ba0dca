"""The training and evaluation steps, as pure functions. Their batches are [pass, row, ...]."""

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
from maxtext.layers.moe.router import RouterSums
from maxtext.models.transformer import Transformer, dealt_params, stack_layers, unstack_layers
from maxtext.models.weights import Params, bind, declared
from maxtext.optimizers import Optimizer, amax_history, clipping_factor, ema, global_norm, spikes
from maxtext.optimizers.schedules import learning_rate_schedule
from maxtext.parallel.rules import each
from maxtext.runtime import cores
from maxtext.specs.names import ROUTER_BIAS
from maxtext.trainers import qk_clip
from maxtext.trainers.balancing import bias_update, router_stats
from maxtext.trainers.loss import LARGEST_LOGITS, Loss, Sums, token_sums
from maxtext.trainers.state import TrainState

Pass = Callable[[Params, Any], tuple[Any, Any]]


def train_step(
    model: Transformer,
    loss: Loss,
    optimizer: Optimizer,
    config: Optimization,
    state: TrainState,
    batch: Batch,
    key: Array,
    frozen: Collection[str] = (),
    peak_rate: Array | None = None,
) -> tuple[TrainState, Sums]:
    """`peak_rate` is the one that the optimizer was built with, if that is not the config's."""
    recent = amax_history.recent(state.opt_state)
    gradients, stats, routers = summed_gradients(model, loss, state.params | recent, batch, key)
    extras: dict[str, Any] = {"amax": {name: gradients.pop(name) for name in recent}} if recent else {}
    divisor = scale = loss.totals(batch).divisor
    if config.grad_dtype == "bfloat16":  # XLA may skip a cast there and back, but not this.
        gradients = {name: jax.lax.reduce_precision(x / divisor, 8, 7) for name, x in gradients.items()}
        scale = jnp.ones_like(divisor)
    # A gradient that is in no norm and no update is never computed.
    norm = global_norm(
        [x for name, x in sorted(gradients.items()) if config.clip_frozen_gradients or name not in frozen]
    )
    norm /= scale
    clipping = clipping_factor(config, norm)
    gradients = jax.tree.map(lambda gradient: gradient * (clipping / scale), gradients)

    if config.skip_step_on_spikes:
        extras |= {"loss": stats["cross_entropy"] / divisor, "norm": norm}
    with jax.named_scope("<optimizer>"):
        updates, opt_state = optimizer.transformation.update(gradients, state.opt_state, state.params, **extras)
    if config.skip_step_on_spikes:
        stats["skipped"] = optax.tree.get(opt_state, "skipped").astype(jnp.float32)
    if routers and loss.balancing and model.spec.moe:
        stats |= router_stats(routers, batch.padding_mask.sum(-1).ravel(), divisor, model.spec.moe, loss.balancing)
        if model.spec.moe.bias:
            updates[ROUTER_BIAS] = bias_update(routers, config.routed_bias_update_rate * (1 - stats.get("skipped", 0)))
    params = optax.apply_updates(state.params, updates)
    if (largest := stats.pop(LARGEST_LOGITS, None)) is not None:
        stats["max_logits"] = largest.max()
        largest = jnp.where(stats.get("skipped", 0), 0, largest)
        params = qk_clip.clipped(model.spec, params, largest, config.qk_clip_threshold)
    if loss.skips_empty:  # Momentum and weight decay would move the weights, and a loss of 0 widen the spikes' limit.
        params, opt_state = spikes.undone(~batch.loss_mask.any(), (params, opt_state), (state.params, state.opt_state))
    params |= {name: state.params[name] for name in frozen}
    if config.ema_decay:
        opt_state = ema.moved(opt_state, params, config.ema_decay)
    # Gradients are float32, and would otherwise widen the moments of bfloat16 weights.
    opt_state = jax.tree.map(lambda new, old: new.astype(old.dtype), opt_state, state.opt_state)
    stats |= {
        "divisor": divisor,
        "masked_rows": (batch.padding_mask.any(-1) & ~batch.loss_mask.any(-1)).mean(),
        "raw_grad_norm": norm,
        "grad_norm": norm * clipping,
        "param_norm": global_norm(params),
        "learning_rate": learning_rate_schedule(config, peak_rate)(state.step),
    }
    return TrainState(state.step + 1, params, opt_state), stats


def eval_step(model: Transformer, optimizer: Optimizer, state: TrainState, batch: Batch) -> Sums:
    def one_pass(params: Params, rows: Batch) -> tuple[Sums, None]:
        return token_sums(bind(model, params), rows, 0.0)[1] | {"divisor": rows.share.sum()}, None

    return over_passes(one_pass, model)(eval_params(optimizer, state), batch)[0]


def eval_params(optimizer: Optimizer, state: TrainState) -> Params:
    """The routers' bias is not the optimizer's to average. ema_decay follows every weight."""
    bias = {name: x for name, x in state.params.items() if name == ROUTER_BIAS and not ema.holds(state.opt_state)}
    return optimizer.eval_params(state.opt_state, state.params) | bias


def summed_gradients(
    model: Transformer, loss: Loss, params: Params, batch: Batch, key: Array
) -> tuple[Params, Sums, RouterSums | None]:
    """The float32 gradient of the objective times its divisor, the loss's sums, and the routers' for all rows."""
    totals = loss.totals(batch)
    # A row's key comes from its number in the global batch, so it is the same on any mesh.
    numbers = jnp.arange(batch.share.size).reshape(batch.share.shape)

    def of_passes(model: Transformer, passes: tuple[Batch, Array]) -> tuple[tuple[Params, Sums], Any]:
        def one_pass(params: Params, item: tuple[Batch, Array]) -> tuple[tuple[Params, Sums], Any]:
            rows, keys = item[0], jax.vmap(jax.random.fold_in, (None, 0))(key, item[1])
            gradient = jax.grad(lambda params: loss(bind(model, params), rows, keys, totals), has_aux=True)
            if model.target.tuning.platform == "gpu":
                gradient = with_scans_in_place(gradient)
            gradients, (sums, routers) = gradient(params)
            by_pass = routers, sums.pop(LARGEST_LOGITS, None)
            return (jax.tree.map(lambda gradient: gradient.astype(jnp.float32), gradients), sums), by_pass

        arranged, as_stored = _for_passes(model, params)
        (gradients, sums), by_pass = over_passes(one_pass, model)(arranged, passes)
        return (as_stored(gradients), sums), by_pass

    summing = _by_data_replica if model.target.tuning.sums_replicas_once else operator.call
    (gradients, sums), (routers, largest) = summing(of_passes, model, (batch, numbers))
    sums |= {} if largest is None else {LARGEST_LOGITS: largest.max(0)}
    # [pass, layer, row, ...] to [layer, pass * row, ...]
    routers = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], numbers.size, *x.shape[3:]), routers)
    return gradients, sums, routers


def _for_passes(model: Transformer, params: Params) -> tuple[Params, Callable[[Params], Params]]:
    """The weights as the passes use them, arranged once a step, and what gives their gradients the stored form."""
    if model.target.tuning.pipeline:
        deal = partial(dealt_params, model)
        back = jax.linear_transpose(
            deal, {name: jax.ShapeDtypeStruct(x.shape, jnp.float32) for name, x in params.items()}
        )
        return deal(params), lambda gradients: back(gradients)[0]
    return params if model.target.tuning.scan_layers else unstack_layers(params), stack_layers


def _by_data_replica(of_passes: Callable[..., Any], model: Transformer, passes: Any) -> Any:
    """Each replica on the data axis adds up all of its own passes first, so gradients cross that axis only once."""
    rules, weights = model.target.rules, declared(model)
    inner, count = rules.within("data"), rules.size(("data",))

    def own(passes: Any) -> Any:
        (gradients, sums), by_pass = of_passes(type(model)(model.spec, replace(model.target, rules=inner)), passes)
        stored = {name: inner.weight(name, x.shape, x.logical_axes).spec for name, x in weights.items()}
        return ({name: inner.place(x, *stored[name]) for name, x in gradients.items()}, sums), by_pass

    def split(x: Array) -> Array:
        return rules.place(x.reshape(len(x), count, -1, *x.shape[2:]), None, "data", inner.batch)

    summed, (routers, largest) = each("data", own, 1)(jax.tree.map(split, passes))
    # [replica, pass, layer, row, ...] to [pass, layer, replica * row, ...]
    routers = jax.tree.map(lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, 2), 2, 4), routers)
    return jax.tree.map(lambda x: x.sum(0), summed), (routers, None if largest is None else largest.max(0))


def over_passes(function: Pass, model: Transformer) -> Pass:
    """The sum of each pass's first result, and the stack of its second."""
    in_turn = partial(_in_turn, function)
    return cores.shared_out(in_turn, model.target.cores) if model.target.cores else in_turn


def _in_turn(function: Pass, params: Params, passes: Any) -> tuple[Any, Any]:
    function = jax.jit(function, inline=True)  # Traced once, for both its shapes and the loop.
    first = jax.tree.map(lambda array: array[0], passes)
    if len(jax.tree.leaves(passes)[0]) == 1:
        summed, kept = function(params, first)
        return summed, jax.tree.map(lambda array: array[None], kept)

    def add(total: Any, rows: Any) -> tuple[Any, Any]:
        # The barrier keeps XLA from hoisting the cast and gathered weights of every layer out of the loop.
        summed, kept = function(*jax.lax.optimization_barrier((params, rows)))
        return jax.tree.map_with_path(merged, total, summed), kept

    def merged(path: Any, total: Array, part: Array) -> Array:
        """What delayed scaling gives in place of a gradient is a maximum."""
        return jnp.maximum(total, part) if ".amax" in jax.tree_util.keystr(path) else total + part

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, jax.eval_shape(function, params, first)[0]), passes)
