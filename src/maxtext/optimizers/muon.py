"""Builds Muon for projections and experts, as `torch.optim.Muon` computes it, with AdamW for all other weights.

NorMuon (arXiv 2510.05491) also evens out the neurons' updates. MuonH keeps each matrix's norm, in place of a decay.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import NamedSharding

from maxtext.configs.schema import Optimization
from maxtext.errors import InputError
from maxtext.optimizers import Optimizer, adamw
from maxtext.optimizers.groups import scaling
from maxtext.optimizers.schedules import Rates
from maxtext.optimizers.weight_decay import weight_decay
from maxtext.specs.groups import Groups
from maxtext.specs.mup import takes_muon

ITERATIONS, COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
ENTRIES_AT_ONCE = 2**26  # A device orthogonalises its matrices in batches of about this size.
TINY = 1e-10  # Keeps the update of a matrix without a gradient at zero.
Matrices = dict[str, Any]  # Stacks of [inputs, outputs], by name.


class NorMuonState(NamedTuple):
    neuron_nu: Matrices  # [..., 1, outputs]: the moving average of each neuron's mean square update.


def build(
    config: Optimization,
    schedule: optax.Schedule,
    decayed: Callable[[Any], Any],
    shardings: Mapping[str, NamedSharding],
    groups: Groups | None = None,
    rates: Rates | None = None,
) -> Optimizer:
    factor, is_muons = (rates or Rates.of(config)).muon_factor, partial(takes_muon, config)
    decay = 0.0 if config.use_muonh else config.muon_weight_decay
    muon = optax.chain(
        optax.trace(config.muon_beta, nesterov=True, accumulator_dtype=config.mu_dtype or None),
        _directions(config, shardings),
        weight_decay(decay, decayed, config.cautious_weight_decay),
        optax.scale_by_learning_rate(lambda step: factor * schedule(step)),
    )
    parts = {"muon": muon, "adamw": adamw.build(config, schedule, decayed).transformation}

    def labels(params: Matrices) -> dict[str, str]:
        return {name: "muon" if is_muons(name) else "adamw" for name in params}

    optimizer = Optimizer(optax.partition(parts, labels))
    if groups and groups.rates:  # Before the projection, which must have the last word on each norm.
        optimizer = scaling(optimizer, groups)
    return _keeping_norms(optimizer, is_muons) if config.use_muonh else optimizer


def _directions(config: Optimization, shardings: Mapping[str, NamedSharding]) -> optax.GradientTransformation:
    """Returns the transformation from the momenta to the directions, which the learning rate then multiplies."""

    def init(params: Matrices) -> Any:
        if not config.use_normuon:
            return optax.EmptyState()
        return NorMuonState(jax.tree.map(lambda x: jnp.zeros((*x.shape[:-2], 1, x.shape[-1]), jnp.float32), params))

    def orthogonal(path: Any, momentum: Array) -> Array:
        return _on_whole_matrices(orthogonalised, momentum.astype(jnp.float32), shardings.get(path[0].key))

    def averaged(nu: Array, update: Array) -> Array:
        return config.normuon_beta2 * nu + (1 - config.normuon_beta2) * jnp.mean(update**2, -2, keepdims=True)

    def sized(update: Array) -> Array:
        if config.use_muonh:
            return _with_norm(update, 1)
        (inputs, outputs), rms = update.shape[-2:], config.muon_consistent_rms
        return (rms * math.sqrt(max(inputs, outputs)) if rms else math.sqrt(max(1, outputs / inputs))) * update

    def update(momenta: Matrices, state: Any, params: Any = None) -> tuple[Matrices, Any]:
        updates = jax.tree.map_with_path(orthogonal, momenta)
        if config.use_normuon:
            state = NorMuonState(jax.tree.map(averaged, state.neuron_nu, updates))
            updates = jax.tree.map(_evened, updates, state.neuron_nu)
        return jax.tree.map(sized, updates), state

    return optax.GradientTransformation(init, update)


def _evened(update: Array, neuron_nu: Array) -> Array:
    """Divides each neuron's update by the root of its recent mean square, and restores the norm of each matrix."""
    return _with_norm(update * lax.rsqrt(jnp.maximum(neuron_nu, TINY)), _norms(update))


def _keeping_norms(optimizer: Optimizer, is_muons: Callable[[str], bool]) -> Optimizer:
    """Makes each matrix's update relative to its norm, and projects the result back to that norm."""

    def projected(weights: Array, relative_update: Array) -> Array:
        weights = weights.astype(jnp.float32)
        norms = _norms(weights)
        return _with_norm(weights + norms * relative_update, norms) - weights

    def update(gradients: Matrices, state: Any, params: Any = None) -> tuple[Matrices, Any]:
        updates, state = optimizer.transformation.update(gradients, state, params)
        return {name: projected(params[name], x) if is_muons(name) else x for name, x in updates.items()}, state

    return Optimizer(optax.GradientTransformation(optimizer.transformation.init, update))


def check_norms(config: Optimization, params: Matrices) -> None:
    """Refuses weights with a matrix of zeros, which MuonH would never move. Every host must call this."""
    matrices = {name: x for name, x in params.items() if takes_muon(config, name)}
    zeros = jax.jit(partial(jax.tree.map, lambda x: ~jnp.any(x != 0, (-2, -1)).all()))(matrices)
    if names := [name for name, has_one in zeros.items() if has_one]:
        raise InputError(
            f"use_muonh=true keeps each matrix's norm, so a matrix of zeros in {names[0]} would stay zero. "
            "Train some steps without use_muonh first."
        )


def _norms(stack: Array) -> Array:
    return jnp.linalg.norm(stack, axis=(-2, -1), keepdims=True)


def _with_norm(stack: Array, norms: Array | float) -> Array:
    return stack * (norms / jnp.maximum(_norms(stack), TINY))


def orthogonalised(matrix: Array) -> Array:
    """Brings every singular value of a matrix near 1 by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = COEFFICIENTS

    def iterate(_: int, x: Array) -> Array:
        gram = x @ x.T
        return a * x + (b * gram + c * gram @ gram) @ x

    return lax.fori_loop(0, ITERATIONS, iterate, matrix / jnp.maximum(jnp.linalg.norm(matrix), 1e-7))


def _on_whole_matrices(function: Callable[[Array], Array], stack: Array, sharding: NamedSharding | None) -> Array:
    """Applies `function` to each matrix of a stack, after an all-to-all that gives each device whole matrices."""
    partition = [*(sharding.spec if sharding else ()), *[None] * stack.ndim][: stack.ndim]
    splits = [(dimension, axes) for dimension, axes in zip((1, 2), partition[-2:], strict=True) if axes]

    def local(parts: Array) -> Array:
        count = math.prod(parts.shape[:-2])
        padding = -count % math.prod(lax.axis_size(axes) for _, axes in splits)
        x = jnp.pad(parts.reshape(count, *parts.shape[-2:]), ((0, padding), (0, 0), (0, 0)))
        for dimension, axes in splits:
            x = lax.all_to_all(x, axes, 0, dimension, tiled=True)
        at_once = max(ENTRIES_AT_ONCE // x[0].size, 1)
        x = lax.map(function, x, batch_size=min(at_once, len(x)))
        for dimension, axes in reversed(splits):
            x = lax.all_to_all(x, axes, dimension, 0, tiled=True)
        return x[:count].reshape(parts.shape)

    if sharding is None:
        return local(stack)
    spec = sharding.spec
    return jax.shard_map(local, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)(stack)
