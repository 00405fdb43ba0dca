"""The output projection fused with the cross-entropy loss, so that the logits of a whole batch never exist."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from maxtext.kernels.matmul import nn, nt, tn, widened
from maxtext.kernels.softmax import cap_slope, exponentials
from maxtext.kernels.target import Target
from maxtext.parallel.rules import Rules
from maxtext.specs.sharding import Axes

SCORING_TILE = 512


class Sums(NamedTuple):
    """Weighted sums of the losses over tokens. Only `objective` has a gradient."""

    objective: Array  # cross_entropy + z_weight * z
    cross_entropy: Array
    z: Array  # The squared log-partition.
    by_token: Array  # Each token's term of `cross_entropy`.


@jax.named_scope("<loss>")
def cross_entropy(
    hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None, target: Target
) -> Sums:
    """Returns the weighted sums of the cross-entropy and the z-loss.

    `hidden` is [batch, token, emb], `table` is the output matrix [vocab, emb] as it is stored, and `targets` and
    `weights` are [batch, token]. `cap` soft-caps the logits.
    """
    rules, tiles = target.rules, target.tuning.loss_tiles
    axes = vocabulary_axes(table, rules)
    kernel = partial(tiled, tiles=tiles, axes=axes) if tiles else partial(reference, axes=axes)

    def per_device(hidden: Array, targets: Array, weights: Array, table: Array) -> Sums:
        shape = targets.shape
        if axes:
            hidden, targets, weights = jax.lax.all_gather((hidden, targets, weights), axes, axis=1, tiled=True)
            targets -= len(table) * jax.lax.axis_index(axes)
        if target.tuning.tiles_span_sequences:
            hidden, targets, weights = (x.swapaxes(0, 1) for x in (hidden, targets, weights))
        table = widened(table) if target.tuning.platform == "cpu" else table
        sums = kernel(hidden.reshape(-1, hidden.shape[-1]), table, targets.ravel(), weights.ravel(), z_weight, cap)
        return jax.tree.map(jnp.atleast_2d, sums._replace(by_token=own_tokens(sums.by_token, shape, axes, target)))

    sharded = rules.with_weights(
        per_device, [rules.stream] * 3, rules.stream, [(table, ("vocab", "embed"))], hidden.dtype
    )
    return summed(sharded(hidden, targets, weights))


def summed(parts: Any) -> Any:
    """Adds up the sums of tiles or of devices, and leaves `by_token` as it is."""
    return jax.tree.map(jnp.sum, parts._replace(by_token=None))._replace(by_token=parts.by_token)


def own_tokens(values: Array, shape: tuple[int, ...], axes: Axes, target: Target) -> Array:
    """Returns a value for each of a device's tokens, in their `shape`, from the values of its tiles of tokens.

    The tiles have the tokens of all devices along `axes`, with zeros for those whose target another device holds.
    """
    rows, columns = shape[0], shape[1] * target.rules.size(axes)
    values = jax.lax.stop_gradient(values).ravel()[: rows * columns]
    values = values.reshape(columns, rows).T if target.tuning.tiles_span_sequences else values.reshape(rows, columns)
    return jax.lax.psum_scatter(values, axes, scatter_dimension=1, tiled=True) if axes else values


def token_scores(hidden: Array, table: Array, targets: Array, cap: float | None, target: Target) -> tuple[Array, Array]:
    """Returns each target's log-probability, and whether it is the likeliest token. Both are [batch, token]."""
    rules = target.rules
    axes = vocabulary_axes(table, rules)

    def one_tile(table: Array, tile: tuple[Array, Array]) -> tuple[Array, Array]:
        scores, (rows, is_local) = logits(tile[0], table, cap), local_targets(tile[1], table)
        picked = jnp.take_along_axis(scores, rows[:, None], axis=1)[:, 0]
        target_logits = jax.lax.psum(jnp.where(is_local, picked, 0), axes)
        max_logit = jax.lax.pmax(scores.max(1), axes)
        shifted = target_logits - max_logit
        partition = jax.lax.psum(jnp.exp(scores - max_logit[:, None]).sum(1), axes)
        return shifted - jnp.log(partition), target_logits >= max_logit

    def per_device(hidden: Array, targets: Array, table: Array) -> Any:
        first_id = len(table) * jax.lax.axis_index(axes) if axes else 0
        targets -= first_id
        tiles = (
            split_into_tiles(jax.lax.collapse(x, 0, 2), -(-targets.size // SCORING_TILE)) for x in (hidden, targets)
        )
        results = jax.lax.map(partial(one_tile, table), tuple(tiles))
        return jax.tree.map(lambda x: x.ravel()[: targets.size].reshape(targets.shape), results)

    token_axes = rules.axes("context") if targets.shape[1] % rules.size(rules.axes("context")) == 0 else ()
    spec = PartitionSpec(rules.batch, token_axes)
    sharded = rules.shard_map(per_device, [spec, spec, PartitionSpec(axes)], spec)
    return sharded(hidden, targets, rules.gather(table, hidden.dtype, axes))


def vocabulary_axes(table: Array, rules: Rules) -> Axes:
    """Returns the tensor axes if they divide the vocabulary. Otherwise returns none, and they shard the tokens."""
    return rules.tensor if len(table) % rules.size(rules.tensor) == 0 else ()


def logits(hidden: Array, table: Array, cap: float | None) -> Array:
    """Returns soft-capped float32 logits [token, vocab] for hidden [token, emb] and table [vocab, emb]."""
    raw = nt(hidden, table)
    return cap * jnp.tanh(raw / cap) if cap else raw


def _sums(log_partition: Array, target_logits: Array, weights: Array, z_weight: float) -> Sums:
    losses, z = (jnp.where(weights != 0, weights * x, 0) for x in (log_partition - target_logits, log_partition**2))
    entropy, z = losses.sum(), z.sum()
    return Sums(entropy + z_weight * z, *jax.lax.stop_gradient((entropy, z, losses)))


def local_targets(targets: Array, table: Array) -> tuple[Array, Array]:
    """Returns each target's row in this shard of the table, clipped, and whether the shard really holds it.

    A token's loss is counted on the device that holds its target.
    """
    rows = targets.clip(0, len(table) - 1)
    return rows, rows == targets


def reference(
    hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None, axes: Axes = ()
) -> Sums:
    """Computes the loss of hidden [token, emb] from all its logits at once. This is the reference implementation.

    `axes` are the mesh axes that shard the table.
    """
    scores, (targets, is_local) = logits(hidden, table, cap), local_targets(targets, table)
    target_logits = jnp.take_along_axis(scores, targets[:, None], axis=1)[:, 0]
    log_partition = jax.nn.logsumexp(scores, axis=1)
    if axes:
        log_partition = jax.nn.logsumexp(jax.lax.all_gather(log_partition, axes), axis=0)
    return _sums(log_partition, target_logits, weights * is_local, z_weight)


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
    """Computes the loss one tile of tokens at a time, and both gradients while each tile's logits are at hand.

    Nothing is recomputed: this costs the same three matmuls as the reference implementation.
    """
    hidden, targets, weights = (split_into_tiles(x, tiles) for x in (hidden, targets, weights))
    return _tiled(hidden, table, targets, weights, z_weight, cap, axes)


def split_into_tiles(x: Array, tiles: int) -> Array:
    """Pads x [token, ...] with zeros, and reshapes it to [tile, token, ...]."""
    x = jnp.pad(x, [(0, -len(x) % tiles)] + [(0, 0)] * (x.ndim - 1))
    return x.reshape(tiles, -1, *x.shape[1:])


@partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def _tiled(
    hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None, axes: Axes
) -> Sums:
    sums = jax.lax.map(
        lambda tile: reference(tile[0], table, tile[1], tile[2], z_weight, cap, axes), (hidden, targets, weights)
    )
    return summed(sums)


def _forward(
    hidden: Array, table: Array, targets: Array, weights: Array, z_weight: float, cap: float | None, axes: Axes
) -> tuple[Sums, tuple[Array, Array]]:
    """Returns the sums, with the gradients of `hidden` and `table` as residuals for the backward pass to scale."""

    def one_tile(d_table: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, Any]:
        hidden, targets, weights = tile
        scores, (targets, is_local) = logits(hidden, table, cap), local_targets(targets, table)
        target_logits = jnp.take_along_axis(scores, targets[:, None], axis=1, mode="promise_in_bounds")[:, 0]
        guess = jax.lax.psum(jnp.where(is_local, target_logits, 0), axes)
        unscaled, partition, shift = exponentials(scores, guess, weights != 0, cap, hidden.dtype, axes)
        log_partition = jnp.log(partition) + shift

        # The gradient of the scores is (softmax * (1 + 2 z_weight log_partition) - one_hot), times the weight.
        # It is kept as `unscaled` times a factor for each token, which is cheaper to apply to the narrow operands.
        gain = 1 + 2 * z_weight * log_partition if z_weight else 1.0
        gain = jnp.where(gain == 0, jnp.finfo(jnp.float32).eps, gain)
        at_target = (jnp.exp(target_logits - shift) - is_local * partition / gain) * cap_slope(target_logits, cap)
        unscaled = _set_one_per_row(unscaled, targets, jnp.where(weights != 0, at_target, 0).astype(unscaled.dtype))
        factor = (weights * gain / partition)[:, None]
        d_hidden = (nn(unscaled, table) * factor).astype(hidden.dtype)
        d_table += tn(unscaled, (hidden * factor).astype(hidden.dtype))
        return d_table, (_sums(log_partition, target_logits, weights * is_local, z_weight), d_hidden)

    d_table, (sums, d_hidden) = jax.lax.scan(one_tile, jnp.zeros(table.shape), (hidden, targets, weights))
    return summed(sums), (d_hidden, d_table.astype(table.dtype))


def _set_one_per_row(matrix: Array, columns: Array, values: Array) -> Array:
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
