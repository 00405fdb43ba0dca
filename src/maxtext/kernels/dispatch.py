"""Takes tokens to the experts that they chose, on this device or across the expert axis, and brings the results back.

`choices` [token, k] holds expert numbers, and the number of experts where a token makes no use of a choice.
Nothing is dropped here, however uneven the choices are.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxtext.parallel.rules import BATCH

# Rows sorted by expert, and the number for each expert, to the experts' outputs.
Compute = Callable[[Array, Array], Array]
HEADROOM = 1.25  # One round of exchange carries this many times an even share.


def on_device(compute: Compute, experts: int, x: Array, choices: Array) -> Array:
    """x [token, width] to [token, k, width], which is 0 for unused choices."""
    order, place, sizes = _sorted(choices, experts)
    used = choices < experts
    place = jnp.where(used, place, choices.size)
    order = jnp.where(jnp.arange(choices.size) < used.sum(), order, choices.size)
    outputs = compute(move(x, order // choices.shape[1], place), sizes)
    return move(outputs, place.ravel(), order[:, None]).reshape(*choices.shape, -1)


def across_devices(
    compute: Compute, experts: int, x: Array, choices: Array, weights: Array, in_step: tuple[str, ...] = BATCH
) -> Array:
    """The weighted sum of each token's outputs, inside a shard_map in which `compute` has this device's experts.

    Tokens travel by all-to-all in rounds of a fixed size, for as long as any device has some left. So memory is that
    of a balanced load, and a load on one expert only takes longer.
    """
    devices, (tokens, k) = lax.axis_size("expert"), choices.shape
    local = experts // devices
    homes = choices // local
    order, place, counts = _sorted(homes, devices)
    starts = counts.cumsum() - counts
    turn = place - starts[jnp.minimum(homes, devices - 1)]  # Each choice's place in the queue for its device.
    most = tokens * min(k, local)
    size = min(math.ceil(HEADROOM * tokens * k / devices), most)

    def exchange(array: Array) -> Array:
        return lax.all_to_all(array.reshape(devices, size, *array.shape[1:]), "expert", 0, 0).reshape(array.shape)

    def one_round(first: Array) -> Array:
        queue = first + jnp.arange(size)
        sent = jnp.where(
            queue < counts[:, None], order.at[starts[:, None] + queue].get(mode="clip"), tokens * k
        ).ravel()
        now = (choices < experts) & (turn >= first) & (turn < first + size)
        slots = jnp.where(now, homes * size + turn - first, devices * size)
        wanted = (choices % local).ravel().at[sent].get(mode="fill", fill_value=local)
        outputs = on_device(compute, local, exchange(move(x, sent // k, slots)), exchange(wanted)[:, None])[:, 0]
        return weighted_sum(move(exchange(outputs), slots.ravel(), sent[:, None]).reshape(tokens, k, -1), weights)

    nothing = jnp.zeros(x.shape, jnp.float32)

    @jax.checkpoint  # Otherwise every possible round would keep its buffers for the backward pass.
    def round_if_needed(first: Array) -> Array:
        left = lax.pmax(counts.max() - first, in_step)  # A TPU's all-to-all is a barrier for its whole slice.
        return lax.cond(left > 0, one_round, lambda first: nothing, first)

    return lax.scan(lambda total, first: (total + round_if_needed(first), None), nothing, jnp.arange(0, most, size))[0]


def weighted_sum(outputs: Array, weights: Array) -> Array:
    """[token, k, width] to [token, width], in float32."""
    return (outputs * weights[..., None]).sum(1)


def _sorted(keys: Array, kinds: int) -> tuple[Array, Array, Array]:
    """The flat positions in order of key, each position's place in that order, and the count of each key."""
    order = jnp.argsort(keys.ravel(), stable=True)
    counts = (keys.reshape(-1, 1) == jnp.arange(kinds)).sum(0)
    return order, jnp.argsort(order).reshape(keys.shape), counts


@jax.custom_vjp
def move(x: Array, sources: Array, destinations: Array) -> Array:
    """x[sources], with 0 for a source out of range.

    `destinations` [row of x, copy] says where each row went. With it the gradient is a gather too, and not a scatter.
    """
    return x.at[sources].get(mode="fill", fill_value=0)


def _move_backward(destinations: Array, gradient: Array) -> tuple[Any, ...]:
    return gradient.at[destinations].get(mode="fill", fill_value=0).sum(1), None, None


move.defvjp(lambda x, sources, destinations: (move(x, sources, destinations), destinations), _move_backward)
