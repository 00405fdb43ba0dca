"""The cross-entropy and the KL divergence from a teacher, fused with both output projections.

Both losses come from one pass over a tile of tokens, so neither model's logits of a whole batch ever exist.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.cross_entropy import local_targets, logits, own_tokens, split_into_tiles, summed, vocabulary_axes
from maxtext.kernels.matmul import nn, tn, widened
from maxtext.kernels.softmax import cap_slope
from maxtext.kernels.target import Target
from maxtext.specs.sharding import Axes

IMPOSSIBLE = -1e30  # The teacher's logit for an id that it lacks. Unlike -inf, it gives 0 when multiplied by 0.


class Head(NamedTuple):
    """What a model's logits are computed from."""

    hidden: Array  # [batch, token, emb]
    table: Array  # The output matrix [vocab, emb], as it is stored.
    cap: float | None  # The soft cap on the logits.


class Sums(NamedTuple):
    """Weighted sums of the losses over tokens. Only `objective` has a gradient."""

    objective: Array  # (1 - alpha) * (cross_entropy + z_weight * z) + alpha * temperature**2 * divergence
    cross_entropy: Array
    z: Array  # The squared log-partition.
    divergence: Array  # KL(teacher, student), with both at the temperature.
    by_token: Array  # Each token's term of `cross_entropy`.


class Constants(NamedTuple):
    """The numbers that are compiled into the loss."""

    alpha: float
    temperature: float
    z_weight: float
    cap: float | None
    teacher_cap: float | None
    teacher_ids: int | None  # How many ids the teacher has, if fewer than the student.
    axes: Axes  # The mesh axes that shard the vocabulary.


@jax.named_scope("<loss>")
def distillation(
    student: Head,
    teacher: Head,
    targets: Array,
    weights: Array,
    alpha: float,
    temperature: float,
    z_weight: float,
    target: Target,
) -> Sums:
    """Returns the weighted sums of the losses. `targets` and `weights` are [batch, token].

    The teacher's distribution is over the student's ids. Its further ids are left out, and those that it lacks have a
    probability of 0.
    """
    rules, tuning, vocab = target.rules, target.tuning, len(student.table)
    axes, missing = vocabulary_axes(student.table, rules), max(vocab - len(teacher.table), 0)
    fewer = len(teacher.table) if missing else None
    constants = Constants(alpha, temperature, z_weight, student.cap, teacher.cap, fewer, axes)

    def per_device(hidden: Array, teacher_hidden: Array, targets: Array, weights: Array, *tables: Array) -> Sums:
        tokens = hidden, teacher_hidden, targets, weights
        if axes:
            tokens = jax.lax.all_gather(tokens, axes, axis=1, tiled=True)
        if tuning.tiles_span_sequences:
            tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), tokens)
        tiles = (split_into_tiles(jax.lax.collapse(x, 0, 2), tuning.loss_tiles or 1) for x in tokens)
        table, teacher_table = (widened(x) if tuning.platform == "cpu" else x for x in tables)
        sums = _tiled(constants, table, teacher_table, *tiles)
        by_token = own_tokens(sums.by_token, targets.shape, axes, target)
        return jax.tree.map(jnp.atleast_2d, sums._replace(by_token=by_token))

    teacher_table = jnp.pad(teacher.table[:vocab], [(0, missing), (0, 0)])
    tables = [(table, ("vocab", "embed")) for table in (student.table, teacher_table)]
    sharded = rules.with_weights(per_device, [rules.stream] * 4, rules.stream, tables, student.hidden.dtype)
    return summed(sharded(student.hidden, teacher.hidden, targets, weights))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiled(constants: Constants, table: Array, teacher_table: Array, *tiles: Array) -> Sums:
    return _forward(constants, table, teacher_table, *tiles)[0]


def _forward(constants: Constants, table: Array, teacher_table: Array, *tiles: Array) -> tuple[Sums, Any]:
    """Returns the sums, with the gradients of the student's table and hidden states for the backward pass to scale."""

    def one_tile(d_table: Array, tile: tuple[Array, ...]) -> tuple[Array, Any]:
        hidden = tile[0]
        sums, d_logits = _losses(constants, table, teacher_table, *tile)
        d_logits = d_logits.astype(hidden.dtype)
        return d_table + tn(d_logits, hidden), (sums, nn(d_logits, table).astype(hidden.dtype))

    d_table, (sums, d_hidden) = jax.lax.scan(one_tile, jnp.zeros(table.shape), tiles)
    return summed(sums), (d_table.astype(table.dtype), d_hidden)


def _backward(constants: Constants, gradients: tuple[Array, Array], d_sums: Sums) -> tuple[Any, ...]:
    d_table, d_hidden = ((gradient * d_sums.objective).astype(gradient.dtype) for gradient in gradients)
    return d_table, None, d_hidden, None, None, None


_tiled.defvjp(_forward, _backward)


def _losses(
    constants: Constants,
    table: Array,
    teacher_table: Array,
    hidden: Array,
    teacher_hidden: Array,
    targets: Array,
    weights: Array,
) -> tuple[Sums, Array]:
    """Returns one tile's sums, and the objective's gradient by this shard of the student's logits before their cap."""
    alpha, temperature, z_weight, cap, teacher_cap, teacher_ids, axes = constants
    first_id = len(table) * jax.lax.axis_index(axes) if axes else 0
    ids = first_id + jnp.arange(len(table))
    ours, theirs = logits(hidden, table, cap), logits(teacher_hidden, teacher_table, teacher_cap)
    if teacher_ids:
        theirs = jnp.where(ids < teacher_ids, theirs, IMPOSSIBLE)

    shift, teacher_shift = jax.lax.pmax((ours.max(1), theirs.max(1)), axes)
    tempered, teacher_tempered = (ours - shift[:, None]) / temperature, (theirs - teacher_shift[:, None]) / temperature
    soft, teacher_soft = jnp.exp(tempered), jnp.exp(teacher_tempered)
    plain = soft ** int(temperature) if temperature in (1, 2, 3, 4) else jnp.exp(ours - shift[:, None])
    terms = plain, soft, teacher_soft, teacher_soft * (teacher_tempered - tempered)
    partition, soft_partition, teacher_partition, gaps = jax.lax.psum(tuple(x.sum(1) for x in terms), axes)
    log_partition = jnp.log(partition) + shift
    divergence = gaps / teacher_partition + jnp.log(soft_partition / teacher_partition)

    # A token's losses are counted on the device that holds its target.
    rows, is_local = local_targets(targets - first_id, table)
    target_logits = jnp.take_along_axis(ours, rows[:, None], axis=1, mode="promise_in_bounds")[:, 0]
    terms_of_tokens = [
        jnp.where(is_local & (weights != 0), weights * x, 0)
        for x in (log_partition - target_logits, log_partition**2, divergence)
    ]
    entropy, z, divergence = map(jnp.sum, terms_of_tokens)
    objective = (1 - alpha) * (entropy + z_weight * z) + alpha * temperature**2 * divergence

    on_entropy, on_divergence = (1 - alpha) * weights, alpha * temperature * weights
    d_logits = (
        plain * (on_entropy * (1 + 2 * z_weight * log_partition) / partition)[:, None]
        - jnp.where(ids == targets[:, None], on_entropy[:, None], 0)
        + soft * (on_divergence / soft_partition)[:, None]
        - teacher_soft * (on_divergence / teacher_partition)[:, None]
    )
    sums = Sums(objective, entropy, z, divergence, terms_of_tokens[0])
    return sums, jnp.where(weights[:, None] != 0, d_logits * cap_slope(ours, cap), 0)
