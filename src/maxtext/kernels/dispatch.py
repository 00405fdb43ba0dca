"""Takes tokens to the experts that they chose, on this device or across the expert axis, and sums the results.

`choices` [token, k] holds expert numbers, and the number of experts where a token makes no use of a choice.
Nothing is dropped here, however uneven the choices are. A choice's weight travels with its token, so the backward pass
needs no expert's output at the token's own device.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxtext.kernels.peers import AXIS, Peers, Runs
from maxtext.kernels.permutation import Sorted, count, for_each_choice, kept, permute, sort, unpermute
from maxtext.parallel.rules import BATCH
from maxtext.specs.kernels import EXCHANGE_HEADROOM

# Rows sorted by expert, their weights [row, 1], and each expert's number of rows, to the experts' weighted outputs.
# Rows after the last expert's hold anything, in the arguments, in the result and in their gradients.
Compute = Callable[[Array, Array, Array], Array]


def on_device(compute: Compute, experts: int, x: Array, choices: Array, weights: Array, rows: int = 0) -> Array:
    """The weighted sum of each token's outputs. `rows` bounds the choices in use, where fewer than all can be."""
    order, place, sizes = sort(choices, experts)
    places = jnp.where(choices < experts, place, choices.size)

    def through_experts(rows: Array, row_weights: Array) -> Array:
        return compute(rows, row_weights, sizes)

    return for_each_choice(through_experts, x, weights, order[: rows or None], places)


def across_devices(
    compute: Compute,
    experts: int,
    x: Array,
    choices: Array,
    weights: Array,
    in_step: tuple[str, ...] = BATCH,
    exchange: str = "padded",
    nodes: int = 1,
    node_share: float = 1.0,
) -> Array:
    """As `on_device`, inside a shard_map in which `compute` has this device's experts.

    A round is one exchange each way, into buffers a little larger than an even load needs. An ordinary load takes one.
    Any other takes more, so it costs time and no memory. Where the axis spans `nodes`, a round has room for
    `node_share` of a device's tokens for each of them, and `exchange` is the one within a node.
    """
    devices, (tokens, k) = lax.axis_size(AXIS), choices.shape
    peers, local = Peers(devices // nodes), experts // devices
    crossing = _Crossing.of(Peers(nodes, peers.count), experts // nodes, tokens, k, node_share)
    senders, rows = (nodes * crossing.tokens, nodes * crossing.choices) if nodes > 1 else (tokens, tokens * k)
    most = min(senders * min(k, local), rows)  # That one device can have for another.
    share = min(math.ceil(EXCHANGE_HEADROOM[exchange] * tokens * k / peers.count), most) if peers.count > 1 else rows
    kind = _Alone if peers.count == 1 else _Ragged if exchange == "ragged" else _Padded
    within = kind(peers, local, share, rows)

    # The loop over rounds has a gradient of its own, which must see the experts' weights as arguments.
    buffers = jnp.zeros((within.room, x.shape[1]), x.dtype), jnp.zeros((within.room, 1), weights.dtype)
    explicit, kernels = jax.closure_convert(compute, *buffers, jnp.zeros(local, jnp.int32))

    def in_one_node(number: Array, routes: Any, x: Array, weights: Array, kernels: Any) -> Array:
        choices, found, loads = routes
        return within.one_round(lambda *rows: explicit(*rows, *kernels), number, choices, found, loads, x, weights)

    def between_nodes(number: Array, routes: Any, x: Array, weights: Array, kernels: Any) -> Array:
        choices, turns, rounds = routes

        def arrived(x: Array, choices: Array, weights: Array) -> Array:
            return in_one_node(number % rounds, (choices, *within.routes(choices)), x, weights, kernels)

        return crossing.one_turn(arrived, turns == number // rounds, x, choices, weights)

    # A TPU's all-to-all is a barrier for its whole slice, so all take as many rounds.
    if nodes > 1:
        turns = crossing.turns(choices)
        # No turn needs more rounds within the node than the tokens of all turns would.
        loads = within.loads(crossing.peers.all_to_all(count(choices, experts)).reshape(nodes, -1).sum(0))
        last_turn, rounds = kept(lax.pmax(jnp.stack([turns.max(), within.rounds(loads)]), in_step))
        routes: Any = choices, turns, jnp.maximum(rounds, 1)
        return _in_rounds(between_nodes, (last_turn + 1) * rounds, routes, (x, weights, kernels))
    routes = within.routes(choices)
    if share == most:
        return in_one_node(jnp.int32(0), (choices, *kept(routes)), x, weights, kernels)
    rounds, routes = kept((lax.pmax(within.rounds(routes[-1]), in_step), routes))
    return _in_rounds(in_one_node, rounds, (choices, *routes), (x, weights, kernels))


@dataclass(frozen=True)
class _Exchange:
    """Among the devices of one node. Its `routes` go to `one_round`."""

    peers: Peers
    local: int  # The experts of a device.
    share: int  # The rows that a round has room for, for each pair of devices.
    rows: int  # The most choices that a device has in use.

    @property
    def experts(self) -> int:
        return self.peers.count * self.local

    @property
    def room(self) -> int:
        """The rows that a device's experts get in a round."""
        return self.peers.count * self.share

    def routes(self, choices: Array) -> tuple[Sorted, Any]:
        found = sort(choices, self.experts)
        return found, self.loads(found.counts)

    def loads(self, counts: Array) -> Any:
        """From this device's count for each expert, what it needs to know of them. Here, its count for each peer."""
        return counts.reshape(-1, self.local).sum(1)

    def rounds(self, loads: Any) -> Array:
        """That this device needs."""
        return -(-loads.max() // self.share)


class _Alone(_Exchange):
    """The node has one device of the axis, so nothing travels."""

    def rounds(self, loads: Any) -> Array:
        return jnp.int32(1)

    def one_round(
        self, compute: Compute, number: Array, choices: Array, found: Sorted, loads: Array, x: Array, weights: Array
    ) -> Array:
        return on_device(compute, self.local, x, choices, weights, self.rows)


class _Queues(NamedTuple):
    """A sender has a run of rows for each expert, and a receiver queues the runs by expert.

    All are [sender, receiver, expert].
    """

    sizes: Array
    sender_starts: Array
    receiver_starts: Array


class _Ragged(_Exchange):
    """Only the rows themselves travel, and they arrive sorted by expert. A round's room is shared by all senders."""

    def loads(self, counts: Array) -> _Queues:
        def starts(sizes: Array) -> Array:
            return sizes.reshape(len(sizes), -1).cumsum(1).reshape(sizes.shape) - sizes

        sizes = self.peers.all_gather(counts).reshape(self.peers.count, -1, self.local)
        return _Queues(sizes, starts(sizes), starts(sizes.transpose(1, 2, 0)).transpose(2, 0, 1))

    def rounds(self, loads: _Queues) -> Array:
        return lax.div(loads.sizes[:, self.peers.own_index].sum() + self.room - 1, self.room)

    def one_round(
        self, compute: Compute, number: Array, choices: Array, found: Sorted, loads: _Queues, x: Array, weights: Array
    ) -> Array:
        me, exchange = self.peers.own_index, self.peers.ragged_all_to_all
        queued = loads.receiver_starts - number * self.room  # A round takes the next part of each queue.
        there = jnp.clip(queued, 0, self.room)
        sizes = jnp.clip(queued + loads.sizes, 0, self.room) - there
        here = loads.sender_starts + jnp.clip(-queued, 0, loads.sizes)
        out = Runs(here[me], sizes[me], there[me], sizes[:, me])
        back = Runs(there[:, me], sizes[:, me], here[:, me], sizes[me])

        def through_experts(*sent: Array) -> Array:
            rows, row_weights = (exchange(array, self.room, out, back) for array in sent)
            return exchange(compute(rows, row_weights, out.recv_sizes.sum(0)), self.rows, back, out)

        first, size = (table.ravel().at[choices].get(mode="fill", fill_value=0) for table in out[:2])
        places = jnp.where((found.place >= first) & (found.place < first + size), found.place, self.rows)
        return for_each_choice(through_experts, x, weights, found.order[: self.rows], places)


class _Padded(_Exchange):
    """Every device sends `share` rows to every other, used or not."""

    def one_round(
        self, compute: Compute, number: Array, choices: Array, found: Sorted, loads: Array, x: Array, weights: Array
    ) -> Array:
        devices, homes, first = self.peers.count, choices // self.local, number * self.share
        starts, exchange = loads.cumsum() - loads, self.peers.all_to_all
        turn = found.place - starts[jnp.minimum(homes, devices - 1)] - first  # In the queue for the choice's device.
        places = jnp.where((homes < devices) & (turn >= 0) & (turn < self.share), homes * self.share + turn, self.room)
        queue = first + jnp.arange(self.share)
        sources = found.order.at[starts[:, None] + queue].get(mode="clip")
        wanted = jnp.where(queue < loads[:, None], choices.ravel()[sources] % self.local, self.local).reshape(-1, 1)

        def through_experts(rows: Array, row_weights: Array) -> Array:
            arrived = exchange(rows), exchange(wanted), exchange(row_weights)
            return exchange(on_device(compute, self.local, *arrived))

        return for_each_choice(through_experts, x, weights, sources.ravel(), places)


@dataclass(frozen=True)
class _Crossing:
    """A token goes once to each node that has any of its experts, to the device there with its own device's index.

    That device takes it to the experts, and sends back their sum. The all-to-all is a padded one, as XLA would turn a
    ragged one between nodes into all-gathers.
    """

    peers: Peers
    experts: int  # Of a node.
    tokens: int  # That a turn has room for, for each node,
    choices: int  # and their choices of that node's experts.

    @classmethod
    def of(cls, peers: Peers, experts: int, tokens: int, k: int, share: float) -> "_Crossing":
        room = min(math.ceil(share * tokens), tokens)
        choices = max(math.ceil(EXCHANGE_HEADROOM["ragged"] * tokens * k / peers.count), k)
        return cls(peers, experts, room, min(choices, room * min(k, experts)))

    def turns(self, choices: Array) -> Array:
        """[token, node]: the turn in which a token goes to a node, or -1. A new one starts when either room is full."""
        counts = (choices[..., None] // self.experts == jnp.arange(self.peers.count)).sum(1)
        most, goes = min(choices.shape[1], self.experts), counts > 0
        turns = (goes.cumsum(0) - 1) // self.tokens
        if self.choices < self.tokens * most:  # A turn's last token may bring `most` choices.
            turns += (counts.cumsum(0) - counts) // (self.choices - most + 1)
        return jnp.where(goes, turns, -1)

    def one_turn(self, arrived: Callable[..., Array], goes: Array, x: Array, choices: Array, weights: Array) -> Array:
        """`arrived` takes the tokens that came to this device, with their choices among its node's experts."""
        nodes, exchange = jnp.arange(self.peers.count), self.peers.all_to_all
        sources = jnp.argsort(~goes.T, stable=True)[:, : self.tokens]
        places = jnp.where(goes, nodes * self.tokens + goes.cumsum(0) - 1, sources.size)
        wanted = choices[sources] - self.experts * nodes[:, None, None]
        in_use = (jnp.arange(self.tokens) < goes.sum(0)[:, None])[..., None] & (wanted >= 0) & (wanted < self.experts)
        wanted = jnp.where(in_use, wanted, self.experts).reshape(sources.size, -1)
        rows, row_weights = (exchange(permute(array, sources.ravel(), places)) for array in (x, weights))
        return unpermute(exchange(arrived(rows, exchange(wanted), row_weights)), sources.ravel(), places)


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
