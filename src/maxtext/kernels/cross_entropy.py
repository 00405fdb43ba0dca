"""The output matrix and the loss together, so that the logits of a whole batch never exist."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.matmul import nn, nt, tn
from maxtext.kernels.target import Target


class Sums(NamedTuple):
    """Weighted, over the tokens. Only `objective` has a gradient."""

    objective: Array  # cross_entropy + z_weight * z
    cross_entropy: Array
    z: Array  # The squared log-partition.


def cross_entropy(
    hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None, target: Target
) -> Sums:
    """hidden [row, token, emb], the stored output matrix [vocab, emb], targets and weights [row, token]."""
    tiles = target.tuning.loss_tiles
    kernel = partial(tiled, tiles=tiles) if tiles else plain

    def local(hidden: Array, targets: Array, weights: Array, table: Array) -> Sums:
        if target.tuning.tiles_span_rows:
            hidden, targets, weights = (x.swapaxes(0, 1) for x in (hidden, targets, weights))
        sums = kernel(hidden.reshape(-1, hidden.shape[-1]), table, targets.ravel(), weights.ravel(), z_weight, cap)
        return jax.tree.map(jnp.atleast_1d, sums)

    sums = target.rules.per_device(local, [None])(hidden, targets, weights, target.rules.gather(table, hidden.dtype))
    return jax.tree.map(jnp.sum, sums)


def logits(hidden: Array, table: Array, cap: float | None) -> Array:
    raw = nt(hidden, table)
    return cap * jnp.tanh(raw / cap) if cap else raw


def _sums(log_partition: Array, picked: Array, weights: Array, z_weight: float) -> Sums:
    entropy, z = (jnp.sum(weights * x, where=weights != 0) for x in (log_partition - picked, log_partition**2))
    return Sums(entropy + z_weight * z, *jax.lax.stop_gradient((entropy, z)))


def plain(hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None) -> Sums:
    """The plain twin, on hidden [token, emb]."""
    scores = logits(hidden, table, cap)
    picked = jnp.take_along_axis(scores, targets[:, None], axis=1)[:, 0]
    return _sums(jax.nn.logsumexp(scores, axis=1), picked, weights, z_weight)


def tiled(
    hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None, tiles: int
) -> Sums:
    """Takes the tokens a tile at a time, and makes both gradients while the tile's logits are at hand.

    Nothing is computed twice: this costs the same three matrix products as the plain loss.
    """

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, -len(x) % tiles)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(tiles, -1, *x.shape[1:])

    return _tiled(cut(hidden), table, cut(targets), cut(weights), z_weight, cap)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _tiled(hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None) -> Sums:
    sums = jax.lax.map(lambda tile: plain(tile[0], table, tile[1], tile[2], z_weight, cap), (hidden, targets, weights))
    return jax.tree.map(jnp.sum, sums)


def _forward(
    hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None
) -> tuple[Sums, tuple[Array, Array]]:
    def one_tile(d_table: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, Any]:
        hidden, targets, weights = tile
        scores = logits(hidden, table, cap)
        top = scores.max(1)
        exponentials = jnp.exp(scores - top[:, None])
        partition = exponentials.sum(1)
        log_partition = jnp.log(partition) + top
        picked = jnp.take_along_axis(scores, targets[:, None], axis=1, mode="promise_in_bounds")[:, 0]

        # The gradient of the scores is (softmax * (1 + 2 z_weight log_partition) - one_hot), times the weight.
        # It is kept as `unscaled` times a factor for each token, which is cheaper to apply to the narrow operands.
        unscaled = exponentials * (1 + 2 * z_weight * log_partition)[:, None] if z_weight else exponentials
        unscaled = _subtract_at(unscaled, targets, partition)
        if cap:
            unscaled *= 1 - (scores / cap) ** 2
        unscaled, factor = unscaled.astype(hidden.dtype), (weights / partition)[:, None]
        d_hidden = (nn(unscaled, table) * factor).astype(hidden.dtype)
        d_table += tn(unscaled, (hidden * factor).astype(hidden.dtype))
        return d_table, (_sums(log_partition, picked, weights, z_weight), d_hidden)

    d_table, (sums, d_hidden) = jax.lax.scan(one_tile, jnp.zeros(table.shape), (hidden, targets, weights))
    return jax.tree.map(jnp.sum, sums), (d_hidden, d_table.astype(table.dtype))


def _subtract_at(matrix: Array, columns: Array, amounts: Array) -> Array:
    """A CPU is faster at changing one entry a row. An accelerator fuses the comparison into the next product."""

    def scatter(matrix: Array) -> Array:
        entries = matrix.at[jnp.arange(len(matrix)), columns]
        return entries.subtract(amounts, unique_indices=True, indices_are_sorted=True, mode="promise_in_bounds")

    def compare(matrix: Array) -> Array:
        return jnp.where(jnp.arange(matrix.shape[1]) == columns[:, None], matrix - amounts[:, None], matrix)

    return jax.lax.platform_dependent(matrix, cpu=scatter, default=compare)


def _backward(z_weight: float, cap: float | None, gradients: tuple[Array, Array], d_sums: Sums) -> tuple[Any, ...]:
    return *((gradient * d_sums.objective).astype(gradient.dtype) for gradient in gradients), None, None


_tiled.defvjp(_forward, _backward)
