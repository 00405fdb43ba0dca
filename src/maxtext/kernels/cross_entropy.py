"""The output matrix and the loss together, so that the logits of a whole batch never exist."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from maxtext.kernels.matmul import nn, nt, tn, widened
from maxtext.kernels.softmax import cap_slope, exponentials
from maxtext.kernels.target import Target
from maxtext.parallel.rules import Axes, Rules

SCORED_AT_ONCE = 512


class Sums(NamedTuple):
    """Weighted, over the tokens. Only `objective` has a gradient."""

    objective: Array  # cross_entropy + z_weight * z
    cross_entropy: Array
    z: Array  # The squared log-partition.


@jax.named_scope("<loss>")
def cross_entropy(
    hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None, target: Target
) -> Sums:
    """hidden [row, token, emb], the stored output matrix [vocab, emb], targets and weights [row, token]."""
    rules, tiles = target.rules, target.tuning.loss_tiles
    axes = _vocabulary_axes(table, rules)
    kernel = partial(tiled, tiles=tiles, axes=axes) if tiles else partial(plain, axes=axes)

    def local(hidden: Array, targets: Array, weights: Array, table: Array) -> Sums:
        if axes:
            hidden, targets, weights = jax.lax.all_gather((hidden, targets, weights), axes, axis=1, tiled=True)
            targets -= len(table) * jax.lax.axis_index(axes)
        if target.tuning.tiles_span_rows:
            hidden, targets, weights = (x.swapaxes(0, 1) for x in (hidden, targets, weights))
        table = widened(table) if target.tuning.platform == "cpu" else table
        sums = kernel(hidden.reshape(-1, hidden.shape[-1]), table, targets.ravel(), weights.ravel(), z_weight, cap)
        return jax.tree.map(jnp.atleast_2d, sums)

    on_devices = rules.with_weights(
        local, [rules.stream] * 3, rules.stream, [(table, ("vocab", "embed"))], hidden.dtype
    )
    return jax.tree.map(jnp.sum, on_devices(hidden, targets, weights))


def token_scores(hidden: Array, table: Array, targets: Array, cap: float | None, target: Target) -> tuple[Array, Array]:
    """For each [row, token]: the log-probability of its target, and whether that is the likeliest."""
    rules = target.rules
    axes = _vocabulary_axes(table, rules)

    def one_tile(table: Array, tile: tuple[Array, Array]) -> tuple[Array, Array]:
        scores, (rows, held) = logits(tile[0], table, cap), _held(tile[1], table)
        picked = jax.lax.psum(jnp.where(held, jnp.take_along_axis(scores, rows[:, None], axis=1)[:, 0], 0), axes)
        top = jax.lax.pmax(scores.max(1), axes)
        return picked - top - jnp.log(jax.lax.psum(jnp.exp(scores - top[:, None]).sum(1), axes)), picked >= top

    def local(hidden: Array, targets: Array, table: Array) -> Any:
        targets -= len(table) * jax.lax.axis_index(axes) if axes else 0
        tiles = (_cut(jax.lax.collapse(x, 0, 2), -(-targets.size // SCORED_AT_ONCE)) for x in (hidden, targets))
        found = jax.lax.map(partial(one_tile, table), tuple(tiles))
        return jax.tree.map(lambda x: x.ravel()[: targets.size].reshape(targets.shape), found)

    split = rules.axes("context") if targets.shape[1] % rules.size(rules.axes("context")) == 0 else ()
    own = PartitionSpec(rules.batch, split)
    on_devices = rules.local(local, [own, own, PartitionSpec(axes)], own)
    return on_devices(hidden, targets, rules.gather(table, hidden.dtype, axes))


def _vocabulary_axes(table: Array, rules: Rules) -> Axes:
    """The tensor axes split the vocabulary if they divide it, and otherwise the tokens."""
    return rules.tensor if len(table) % rules.size(rules.tensor) == 0 else ()


def logits(hidden: Array, table: Array, cap: float | None) -> Array:
    raw = nt(hidden, table)
    return cap * jnp.tanh(raw / cap) if cap else raw


def _sums(log_partition: Array, picked: Array, weights: Array, z_weight: float) -> Sums:
    entropy, z = (jnp.sum(weights * x, where=weights != 0) for x in (log_partition - picked, log_partition**2))
    return Sums(entropy + z_weight * z, *jax.lax.stop_gradient((entropy, z)))


def _held(targets: Array, table: Array) -> tuple[Array, Array]:
    """A row of this part of the table for each target, and whether it is the target's. A token counts where it is."""
    rows = targets.clip(0, len(table) - 1)
    return rows, rows == targets


def plain(
    hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None, axes: Axes = ()
) -> Sums:
    """The plain twin, on hidden [token, emb]. `axes` are the mesh's that split the table."""
    scores, (targets, held) = logits(hidden, table, cap), _held(targets, table)
    picked, log_partition = (
        jnp.take_along_axis(scores, targets[:, None], axis=1)[:, 0],
        jax.nn.logsumexp(scores, axis=1),
    )
    if axes:
        log_partition = jax.nn.logsumexp(jax.lax.all_gather(log_partition, axes), axis=0)
    return _sums(log_partition, picked, weights * held, z_weight)


def tiled(
    hidden: Array,
    table: Array,
    targets: Array,
    weights: Array,
    z_weight: float,
    cap: float | None,
    tiles: int,
    axes: Axes = (),
) -> Sums:
    """Takes the tokens a tile at a time, and makes both gradients while the tile's logits are at hand.

    Nothing is computed twice: this costs the same three matrix products as the plain loss.
    """
    return _tiled(_cut(hidden, tiles), table, _cut(targets, tiles), _cut(weights, tiles), z_weight, cap, axes)


def _cut(x: Array, tiles: int) -> Array:
    x = jnp.pad(x, [(0, -len(x) % tiles)] + [(0, 0)] * (x.ndim - 1))
    return x.reshape(tiles, -1, *x.shape[1:])


@partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def _tiled(
    hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None, axes: Axes
) -> Sums:
    sums = jax.lax.map(
        lambda tile: plain(tile[0], table, tile[1], tile[2], z_weight, cap, axes), (hidden, targets, weights)
    )
    return jax.tree.map(jnp.sum, sums)


def _forward(
    hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None, axes: Axes
) -> tuple[Sums, tuple[Array, Array]]:
    def one_tile(d_table: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, Any]:
        hidden, targets, weights = tile
        scores, (targets, held) = logits(hidden, table, cap), _held(targets, table)
        picked = jnp.take_along_axis(scores, targets[:, None], axis=1, mode="promise_in_bounds")[:, 0]
        guess = jax.lax.psum(jnp.where(held, picked, 0), axes)
        unscaled, partition, shift = exponentials(scores, guess, weights != 0, cap, hidden.dtype, axes)
        log_partition = jnp.log(partition) + shift

        # The gradient of the scores is (softmax * (1 + 2 z_weight log_partition) - one_hot), times the weight.
        # It is kept as `unscaled` times a factor for each token, which is cheaper to apply to the narrow operands.
        gain = 1 + 2 * z_weight * log_partition if z_weight else 1.0
        gain = jnp.where(gain == 0, jnp.finfo(jnp.float32).eps, gain)
        at_target = (jnp.exp(picked - shift) - held * partition / gain) * cap_slope(picked, cap)
        unscaled = _set_at(unscaled, targets, jnp.where(weights != 0, at_target, 0).astype(unscaled.dtype))
        factor = (weights * gain / partition)[:, None]
        d_hidden = (nn(unscaled, table) * factor).astype(hidden.dtype)
        d_table += tn(unscaled, (hidden * factor).astype(hidden.dtype))
        return d_table, (_sums(log_partition, picked, weights * held, z_weight), d_hidden)

    d_table, (sums, d_hidden) = jax.lax.scan(one_tile, jnp.zeros(table.shape), (hidden, targets, weights))
    return jax.tree.map(jnp.sum, sums), (d_hidden, d_table.astype(table.dtype))


def _set_at(matrix: Array, columns: Array, values: Array) -> Array:
    """Replaces one entry in each row. A TPU fuses a comparison into the next matmul. Others write in place."""

    def scatter(matrix: Array) -> Array:
        entries = matrix.at[jnp.arange(len(matrix)), columns]
        return entries.set(values, unique_indices=True, indices_are_sorted=True, mode="promise_in_bounds")

    def compare(matrix: Array) -> Array:
        return jnp.where(jnp.arange(matrix.shape[1]) == columns[:, None], values[:, None], matrix)

    return jax.lax.platform_dependent(matrix, tpu=compare, default=scatter)


def _backward(
    z_weight: float, cap: float | None, axes: Axes, gradients: tuple[Array, Array], d_sums: Sums
) -> tuple[Any, ...]:
    return *((gradient * d_sums.objective).astype(gradient.dtype) for gradient in gradients), None, None


_tiled.defvjp(_forward, _backward)
