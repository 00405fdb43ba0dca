"""Takes tokens to the experts that they chose, on this device or across the expert axis, and brings the results back.

`choices` [token, k] holds expert numbers, and the number of experts where a token makes no use of a choice.
Nothing is dropped here, however uneven the choices are.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxtext.parallel.rules import BATCH
from maxtext.specs.kernels import EXCHANGE_HEADROOM

# Rows sorted by expert, and the number for each expert, to the experts' outputs.
Compute = Callable[[Array, Array], Array]
HEADROOM = EXCHANGE_HEADROOM["padded"]


def on_device(compute: Compute, experts: int, x: Array, choices: Array) -> Array:
    """x [token, width] to [token, k, width], which is 0 for unused choices."""
    order, place, sizes = _sorted(choices, experts)
    used = choices < experts
    place = jnp.where(used, place, choices.size)
    order = jnp.where(jnp.arange(choices.size) < used.sum(), order, choices.size)
    outputs = compute(move(x, order // choices.shape[1], place), sizes)
    return move(outputs, place.ravel(), order[:, None]).reshape(*choices.shape, -1)


def across_devices(
    compute: Compute,
    experts: int,
    x: Array,
    choices: Array,
    weights: Array,
    in_step: tuple[str, ...] = BATCH,
    exchange: str = "padded",
) -> Array:
    """The weighted sum of each token's outputs, inside a shard_map in which `compute` has this device's experts.

    A round is one exchange each way, into buffers a little larger than an even load needs. An ordinary load takes one.
    Any other takes more, so it costs time and no memory.
    """
    devices, (tokens, k) = lax.axis_size("expert"), choices.shape
    local = experts // devices
    most = tokens * min(k, local)  # That one device can have for another.
    share = min(math.ceil(EXCHANGE_HEADROOM[exchange] * tokens * k / devices), most)
    if exchange == "ragged":
        order, place, counts = _sorted(choices, experts)
        counts = lax.all_gather(counts, "expert").reshape(devices, devices, local)
        rounds, one_round = -(-counts.sum((0, 2)).max() // (devices * share)), _ragged_round
    else:
        order, place, counts = _sorted(choices // local, devices)
        rounds, one_round = -(-counts.max() // share), _padded_round
    # The loop over rounds has a gradient of its own, which must see the experts' weights as arguments.
    explicit, kernels = jax.closure_convert(
        compute, jnp.zeros((devices * share, x.shape[1]), x.dtype), jnp.zeros(local, jnp.int32)
    )

    def summed(number: Array, routes: Any, x: Array, weights: Array, kernels: Any) -> Array:
        outputs = one_round(lambda *both: explicit(*both, *kernels), local, share, number, x, *routes)
        return weighted_sum(outputs.reshape(tokens, k, -1), weights)

    routes = choices, order, place, counts
    if share == most:
        return summed(jnp.int32(0), routes, x, weights, kernels)
    # A TPU's all-to-all is a barrier for its whole slice, so all take as many rounds.
    return _in_rounds(summed, lax.pmax(rounds, in_step), routes, (x, weights, kernels))


def _ragged_round(compute: Compute, local: int, share: int, number: Array, x: Array, *routes: Array) -> Array:
    """Only the rows themselves travel, and they arrive sorted by expert. `counts` is [sender, receiver, expert]."""
    choices, order, place, counts = routes
    me, size = lax.axis_index("expert"), len(counts) * share

    def starts(counts: Array) -> Array:
        return counts.reshape(len(counts), -1).cumsum(1).reshape(counts.shape) - counts

    # A sender has a run of rows for each expert. A receiver queues the runs by expert, and a round takes `size` rows.
    queued = starts(counts.transpose(1, 2, 0)).transpose(2, 0, 1) - number * size
    there = jnp.clip(queued, 0, size)
    sizes = jnp.clip(queued + counts, 0, size) - there
    here = starts(counts) + jnp.clip(-queued, 0, counts)
    out = here[me], sizes[me], there[me], sizes[:, me]
    back = there[:, me], sizes[:, me], here[:, me], sizes[me]

    rows = _exchange(move(x, order // choices.shape[1], place), size, out, back)
    outputs = _exchange(compute(rows, sizes[:, me].sum(0)), choices.size, back, out)
    return move(outputs, place.ravel(), order[:, None])


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _exchange(x: Array, size: int, out: tuple[Array, ...], back: tuple[Array, ...]) -> Array:
    """`size` rows, with 0 where none arrived. `out` and `back` hold the offsets and sizes of both directions."""
    zeros = jnp.zeros((size, x.shape[1]), x.dtype)
    return lax.ragged_all_to_all(x, zeros, *(table.ravel() for table in out), axis_name="expert")


_exchange.defvjp(
    lambda x, size, out, back: (_exchange(x, size, out, back), (x[:, :0], out, back)),
    lambda size, kept, gradient: (_exchange(gradient, len(kept[0]), kept[2], kept[1]), None, None),
)


def _padded_round(compute: Compute, local: int, share: int, number: Array, x: Array, *routes: Array) -> Array:
    """Every device sends `share` rows to every other, used or not. `counts` has its own rows for each."""
    choices, order, place, counts = routes
    devices, homes, first = len(counts), choices // local, number * share
    starts = counts.cumsum() - counts
    turn = place - starts[jnp.minimum(homes, devices - 1)] - first  # Each choice's place in the queue for its device.

    def exchange(array: Array) -> Array:
        return lax.all_to_all(array.reshape(devices, share, *array.shape[1:]), "expert", 0, 0).reshape(array.shape)

    queue = first + jnp.arange(share)
    sent = jnp.where(queue < counts[:, None], order.at[starts[:, None] + queue].get(mode="clip"), choices.size).ravel()
    slots = jnp.where((homes < devices) & (turn >= 0) & (turn < share), homes * share + turn, devices * share)
    wanted = (choices % local).ravel().at[sent].get(mode="fill", fill_value=local)
    rows = exchange(move(x, sent // choices.shape[1], slots))
    outputs = on_device(compute, local, rows, exchange(wanted)[:, None])[:, 0]
    return move(exchange(outputs), slots.ravel(), sent[:, None])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_rounds(one_round: Callable[..., Array], rounds: Array, routes: Any, operands: Any) -> Array:
    """The sum of `one_round(number, routes, *operands)` over at least one round.

    The first keeps what the remat policy says. The others are rare, so the backward pass computes them again.
    """
    return _rounds_forward(one_round, rounds, routes, operands)[0]


def _rounds_forward(one_round: Callable[..., Array], rounds: Array, routes: Any, operands: Any) -> tuple[Array, Any]:
    first, pull_back = jax.vjp(partial(one_round, jnp.int32(0), routes), *operands)
    total = lax.fori_loop(1, rounds, lambda number, total: total + one_round(number, routes, *operands), first)
    return total, (pull_back, rounds, routes, operands)


def _rounds_backward(one_round: Callable[..., Array], residuals: Any, gradient: Array) -> tuple[Any, ...]:
    pull_back, rounds, routes, operands = residuals

    def add(number: Array, totals: Any) -> Any:
        return jax.tree.map(jnp.add, totals, jax.vjp(partial(one_round, number, routes), *operands)[1](gradient))

    return None, None, lax.fori_loop(1, rounds, add, pull_back(gradient))


_in_rounds.defvjp(_rounds_forward, _rounds_backward)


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
