"""Builds Muon for projections and experts, as `torch.optim.Muon` computes it, with AdamW for all other weights."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import NamedSharding

from maxtext.configs.schema import Optimization
from maxtext.optimizers import Optimizer, adamw
from maxtext.optimizers.schedules import Rates
from maxtext.specs.mup import takes_muon

ITERATIONS, COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
ENTRIES_AT_ONCE = 2**26  # A device orthogonalises its matrices in batches of about this size.


def build(
    config: Optimization,
    schedule: optax.Schedule,
    decayed: Callable[[Any], Any],
    shardings: Mapping[str, NamedSharding],
    rates: Rates | None = None,
) -> Optimizer:
    factor = (rates or Rates.of(config)).muon_factor

    def label(name: str) -> str:
        return "muon" if takes_muon(config, name) else "adamw"

    def direction(name: str, momentum: Array) -> Array:
        inputs, outputs = momentum.shape[-2:]
        rms = config.muon_consistent_rms
        scale = rms * math.sqrt(max(inputs, outputs)) if rms else math.sqrt(max(1, outputs / inputs))
        return scale * _on_whole_matrices(orthogonalised, momentum.astype(jnp.float32), shardings.get(name))

    def directions(momenta: dict[str, Any], params: Any) -> dict[str, Any]:
        return jax.tree.map_with_path(lambda path, momentum: direction(path[0].key, momentum), momenta)

    muon = optax.chain(
        optax.trace(config.muon_beta, nesterov=True, accumulator_dtype=config.mu_dtype or None),
        optax.stateless(directions),
        optax.add_decayed_weights(config.muon_weight_decay, decayed),
        optax.scale_by_learning_rate(lambda step: factor * schedule(step)),
    )
    parts = {"muon": muon, "adamw": adamw.build(config, schedule, decayed).transformation}
    return Optimizer(optax.partition(parts, lambda params: {name: label(name) for name in params}))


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
    return jax.shard_map(local, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec, check_vma=False)(
        stack
    )
