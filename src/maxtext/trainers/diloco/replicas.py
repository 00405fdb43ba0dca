"""Runs this trainer's own step under DiLoCo, and finds the weights to evaluate."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.configs.schema import Diloco
from maxtext.data.batch import Batch
from maxtext.metrics.report import AUX
from maxtext.models.aux import Reported
from maxtext.models.weights import Params
from maxtext.optimizers import Optimizer, ema
from maxtext.parallel.rules import vmap_unbatched
from maxtext.trainers.diloco.diloco import Step, build_diloco_train_step
from maxtext.trainers.diloco.state import DiLoCoTrainState
from maxtext.trainers.diloco.sync import PendingSync
from maxtext.trainers.objectives.loss import Sums
from maxtext.trainers.state import TrainState
from maxtext.trainers.step import eval_params


def train_step(
    config: Diloco,
    inner_step: Step,
    state: DiLoCoTrainState,
    batch: Batch,
    key: Array,
    pending_sync: PendingSync | None = None,
) -> tuple[DiLoCoTrainState, Sums]:
    """Runs one step on all replicas, and returns the new state with the replicas' combined statistics.

    Losses are the mean over the replicas that have targets, as the last batch of an epoch can leave some without.
    """

    def divided(state: TrainState, batch: Batch, key: Array) -> tuple[TrainState, Sums]:
        state, stats = inner_step(state, batch, key)
        losses = {
            name: stats[name] / stats["divisor"] for name in ("cross_entropy", "z", "divergence") if name in stats
        }
        # The outer step takes the mean over the replicas, so a maximum is taken first.
        losses[AUX] = {name: _largest(each) for name, each in stats[AUX].items()}
        return state, stats | losses | {"divisor": batch.share.any().astype(jnp.float32)}

    state, stats = build_diloco_train_step(config, divided, pending_sync)(state, batch, key)
    busy = jnp.where(stats["divisor"] > 0, stats["divisor"], 1)
    replicas = len(batch.share)
    aux = {name: _over_replicas(each, busy, replicas) for name, each in stats[AUX].items()}
    return state, stats | {AUX: aux, "divisor": busy, "tokens": batch.loss_mask.sum()}


def global_eval_params(optimizer: Optimizer, state: DiLoCoTrainState) -> Params:
    """Returns the weights to evaluate: the global ones, plus the replicas' mean offset to their averaged weights."""
    if not optimizer.averages:
        return state.params

    def moved(shared: Array, local: Array, average: Array) -> Array:
        return (shared + (average.astype(jnp.float32) - local).mean(0)).astype(shared.dtype)

    averages = jax.vmap(partial(eval_params, optimizer))(state.inner_state)
    if ema.holds(state.inner_state.opt_state):  # Each replica's has followed it through the syncs.
        return jax.tree.map(lambda average: average.mean(0), averages)
    return jax.tree.map(moved, state.params, state.inner_state.params, averages)


def _largest(reported: Reported) -> Reported:
    """Gives every replica the largest of a statistic that combines by maximum, and leaves the others alone."""
    if reported.reduction.combines != "max":
        return reported
    return jax.tree.map(partial(vmap_unbatched, "diloco"), reported)


def _over_replicas(reported: Reported, busy_share: Array, replicas: int) -> Reported:
    """Turns the mean over all replicas into their sum, or into the mean over those that have targets."""
    factor = {"mean": 1 / busy_share, "sum": replicas, "max": 1}[reported.reduction.combines]
    return jax.tree.map(lambda mean: mean * factor, reported)
