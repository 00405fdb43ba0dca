"""Dispatches tokens to their experts, on this device or across the expert axis, and combines the results.

x is [token, width]. `choices` [token, k] holds expert indices, or the number of experts for an unused choice, and
`weights` [token, k] holds the router's weights. A row is the copy of a token for one choice.

No token is dropped here, however uneven the load. A choice's weight travels with its token, so the backward pass needs
no expert's output on the token's own device.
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
from maxtext.kernels.permutation import Sorted, count, for_each_choice, permute, save_for_backward, sort, unpermute
from maxtext.layers.moe.kernels import EXCHANGE_HEADROOM
from maxtext.parallel.rules import BATCH

# Maps rows [row, width] sorted by expert, their weights [row, 1] and the rows per expert to the weighted outputs.
# Rows after the last expert's are undefined, in the arguments, in the result and in their gradients.
Compute = Callable[[Array, Array, Array], Array]


def on_device(compute: Compute, experts: int, x: Array, choices: Array, weights: Array, rows: int = 0) -> Array:
    """Returns each token's weighted sum of its experts' outputs, where this device has all the experts.

    `rows`, if given, is an upper bound on the number of choices in use.
    """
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
    lockstep_axes: tuple[str, ...] = BATCH,
    exchange: str = "padded",
    nodes: int = 1,
    node_share: float = 1.0,
) -> Array:
    """Returns each token's weighted sum of expert outputs, inside a shard_map. `compute` runs the local experts.

    A round is one exchange each way, into buffers a little larger than a balanced load needs. An ordinary load takes
    one round. A skewed load takes more, so it costs time and no memory. Where the axis spans `nodes`, a round has
    capacity for `node_share` of a device's tokens for each node, and `exchange` is the kind used within a node. All
    devices along the axes `lockstep_axes` take the same number of rounds.
    """
    devices, (tokens, k) = lax.axis_size(AXIS), choices.shape
    peers, local_experts = Peers(devices // nodes), experts // devices
    inter_node = _InterNodeExchange.of(Peers(nodes, peers.count), experts // nodes, tokens, k, node_share)
    senders, rows = (nodes * inter_node.tokens, nodes * inter_node.choices) if nodes > 1 else (tokens, tokens * k)
    max_pair_rows = min(senders * min(k, local_experts), rows)  # From one device to another.
    intra_node: _NoExchange | _RaggedExchange | _PaddedExchange
    if peers.count == 1:
        pair_capacity = rows
        intra_node = _NoExchange(peers, local_experts, pair_capacity, rows)
    else:
        pair_capacity = min(math.ceil(EXCHANGE_HEADROOM[exchange] * tokens * k / peers.count), max_pair_rows)
        kind = _RaggedExchange if exchange == "ragged" else _PaddedExchange
        intra_node = kind(peers, local_experts, pair_capacity, rows)

    # The loop over rounds has a gradient of its own, which must see the experts' weights as arguments.
    buffers = jnp.zeros((intra_node.capacity, x.shape[1]), x.dtype), jnp.zeros((intra_node.capacity, 1), weights.dtype)
    closed_compute, expert_weights = jax.closure_convert(compute, *buffers, jnp.zeros(local_experts, jnp.int32))

    def in_one_node(round_index: Array, routes: Any, x: Array, weights: Array, expert_weights: Any) -> Array:
        choices, by_expert, loads = routes
        return intra_node.one_round(
            lambda *rows: closed_compute(*rows, *expert_weights), round_index, choices, by_expert, loads, x, weights
        )

    def between_nodes(round_index: Array, routes: Any, x: Array, weights: Array, expert_weights: Any) -> Array:
        choices, turns, rounds = routes

        def arrived(x: Array, choices: Array, weights: Array) -> Array:
            return in_one_node(round_index % rounds, (choices, *intra_node.routes(choices)), x, weights, expert_weights)

        return inter_node.one_turn(arrived, turns == round_index // rounds, x, choices, weights)

    # A TPU's all-to-all is a barrier for its whole slice, so all take as many rounds.
    if nodes > 1:
        turns = inter_node.turns(choices)
        # No turn needs more rounds within the node than the tokens of all turns would.
        loads = intra_node.loads(inter_node.peers.all_to_all(count(choices, experts)).reshape(nodes, -1).sum(0))
        last_turn, rounds = save_for_backward(
            lax.pmax(jnp.stack([turns.max(), intra_node.rounds(loads)]), lockstep_axes)
        )
        routes: Any = choices, turns, jnp.maximum(rounds, 1)
        return _in_rounds(between_nodes, (last_turn + 1) * rounds, routes, (x, weights, expert_weights))
    routes = intra_node.routes(choices)
    if pair_capacity == max_pair_rows:
        return in_one_node(jnp.int32(0), (choices, *save_for_backward(routes)), x, weights, expert_weights)
    rounds, routes = save_for_backward((lax.pmax(intra_node.rounds(routes[-1]), lockstep_axes), routes))
    return _in_rounds(in_one_node, rounds, (choices, *routes), (x, weights, expert_weights))


@dataclass(frozen=True)
class _Exchange:
    """An exchange of tokens among the devices of one node. A subclass's `one_round` takes the result of `routes`."""

    peers: Peers
    local_experts: int
    pair_capacity: int  # The rows that one device can send to another in a round.
    rows: int  # The most choices that a device has in use.

    @property
    def experts(self) -> int:
        return self.peers.count * self.local_experts

    @property
    def capacity(self) -> int:
        """The number of rows that a device's experts can receive in a round."""
        return self.peers.count * self.pair_capacity

    def routes(self, choices: Array) -> tuple[Sorted, Any]:
        """Returns the choices sorted by expert, and the loads that follow from them."""
        by_expert = sort(choices, self.experts)
        return by_expert, self.loads(by_expert.counts)

    def loads(self, counts: Array) -> Any:
        """Turns this device's rows per expert into the loads that a round needs: by default, its rows per peer."""
        return counts.reshape(-1, self.local_experts).sum(1)

    def rounds(self, loads: Any) -> Array:
        """Returns the number of rounds that this device needs."""
        return -(-loads.max() // self.pair_capacity)


class _NoExchange(_Exchange):
    """The exchange for a node with only one device of the expert axis, where nothing is sent."""

    def rounds(self, loads: Any) -> Array:
        return jnp.int32(1)

    def one_round(
        self,
        compute: Compute,
        round_index: Array,
        choices: Array,
        by_expert: Sorted,
        loads: Array,
        x: Array,
        weights: Array,
    ) -> Array:
        return on_device(compute, self.local_experts, x, choices, weights, self.rows)


class _Queues(NamedTuple):
    """The runs of rows that senders have for each expert, which a receiver queues by expert.

    Every field is [sender, receiver, expert].
    """

    sizes: Array
    sender_starts: Array
    receiver_starts: Array


class _RaggedExchange(_Exchange):
    """A ragged all-to-all, which sends no padding and delivers rows sorted by expert. Senders share the capacity."""

    def loads(self, counts: Array) -> _Queues:
        def starts(sizes: Array) -> Array:
            return sizes.reshape(len(sizes), -1).cumsum(1).reshape(sizes.shape) - sizes

        sizes = self.peers.all_gather(counts).reshape(self.peers.count, -1, self.local_experts)
        return _Queues(sizes, starts(sizes), starts(sizes.transpose(1, 2, 0)).transpose(2, 0, 1))

    def rounds(self, loads: _Queues) -> Array:
        return lax.div(loads.sizes[:, self.peers.own_index].sum() + self.capacity - 1, self.capacity)

    def one_round(
        self,
        compute: Compute,
        round_index: Array,
        choices: Array,
        by_expert: Sorted,
        loads: _Queues,
        x: Array,
        weights: Array,
    ) -> Array:
        me, exchange = self.peers.own_index, self.peers.ragged_all_to_all
        queued = loads.receiver_starts - round_index * self.capacity  # A round takes the next part of each queue.
        receiver_offsets = jnp.clip(queued, 0, self.capacity)
        sizes = jnp.clip(queued + loads.sizes, 0, self.capacity) - receiver_offsets
        sender_offsets = loads.sender_starts + jnp.clip(-queued, 0, loads.sizes)
        out = Runs(sender_offsets[me], sizes[me], receiver_offsets[me], sizes[:, me])
        back = Runs(receiver_offsets[:, me], sizes[:, me], sender_offsets[:, me], sizes[me])

        def through_experts(*sent: Array) -> Array:
            rows, row_weights = (exchange(array, self.capacity, out, back) for array in sent)
            return exchange(compute(rows, row_weights, out.recv_sizes.sum(0)), self.rows, back, out)

        first, size = (table.ravel().at[choices].get(mode="fill", fill_value=0) for table in out[:2])
        places = jnp.where((by_expert.place >= first) & (by_expert.place < first + size), by_expert.place, self.rows)
        return for_each_choice(through_experts, x, weights, by_expert.order[: self.rows], places)


class _PaddedExchange(_Exchange):
    """A dense all-to-all, in which every device sends `pair_capacity` rows to every other, used or not."""

    def one_round(
        self,
        compute: Compute,
        round_index: Array,
        choices: Array,
        by_expert: Sorted,
        loads: Array,
        x: Array,
        weights: Array,
    ) -> Array:
        devices, owners, first = self.peers.count, choices // self.local_experts, round_index * self.pair_capacity
        starts, exchange = loads.cumsum() - loads, self.peers.all_to_all
        # Each choice's position in this round's part of the queue for its expert's device.
        position = by_expert.place - starts[jnp.minimum(owners, devices - 1)] - first
        in_round = (owners < devices) & (position >= 0) & (position < self.pair_capacity)
        places = jnp.where(in_round, owners * self.pair_capacity + position, self.capacity)
        queue = first + jnp.arange(self.pair_capacity)
        sources = by_expert.order.at[starts[:, None] + queue].get(mode="clip")
        wanted = jnp.where(
            queue < loads[:, None], choices.ravel()[sources] % self.local_experts, self.local_experts
        ).reshape(-1, 1)

        def through_experts(rows: Array, row_weights: Array) -> Array:
            arrived = exchange(rows), exchange(wanted), exchange(row_weights)
            return exchange(on_device(compute, self.local_experts, *arrived))

        return for_each_choice(through_experts, x, weights, sources.ravel(), places)


@dataclass(frozen=True)
class _InterNodeExchange:
    """Sends a token once to each node that has any of its experts, to the device with the sender's index in its node.

    That device takes it to the experts, and sends back their sum. The all-to-all is a padded one, as XLA would turn a
    ragged one between nodes into all-gathers.
    """

    peers: Peers
    experts: int  # The number on each node.
    tokens: int  # A turn's capacity in tokens, for each node.
    choices: int  # A turn's capacity in choices of that node's experts.

    @classmethod
    def of(cls, peers: Peers, experts: int, tokens: int, k: int, share: float) -> "_InterNodeExchange":
        capacity = min(math.ceil(share * tokens), tokens)
        choices = max(math.ceil(EXCHANGE_HEADROOM["ragged"] * tokens * k / peers.count), k)
        return cls(peers, experts, capacity, min(choices, capacity * min(k, experts)))

    def turns(self, choices: Array) -> Array:
        """Returns the turn in which each token goes to each node, or -1, as [token, node].

        A new turn starts when the capacity in either tokens or choices is reached.
        """
        counts = (choices[..., None] // self.experts == jnp.arange(self.peers.count)).sum(1)
        most, goes = min(choices.shape[1], self.experts), counts > 0
        turns = (goes.cumsum(0) - 1) // self.tokens
        if self.choices < self.tokens * most:  # A turn's last token may bring `most` choices.
            turns += (counts.cumsum(0) - counts) // (self.choices - most + 1)
        return jnp.where(goes, turns, -1)

    def one_turn(self, arrived: Callable[..., Array], goes: Array, x: Array, choices: Array, weights: Array) -> Array:
        """Sends the tokens that `goes` [token, node] marks, and returns each token's sum of the results.

        `arrived` is called on the tokens that this device receives, their choices among its node's experts, and their
        weights.
        """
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
    """Returns the sum of `one_round(round_index, routes, *operands)` over at least one round.

    The first round saves what the remat policy says. The others are rare, so the backward pass recomputes them.
    """
    return _rounds_forward(one_round, rounds, routes, operands)[0]


def _rounds_forward(one_round: Callable[..., Array], rounds: Array, routes: Any, operands: Any) -> tuple[Array, Any]:
    first, pull_back = jax.vjp(partial(one_round, jnp.int32(0), routes), *operands)
    total = lax.fori_loop(
        1, rounds, lambda round_index, total: total + one_round(round_index, routes, *operands), first
    )
    return total, (pull_back, rounds, routes, operands)


def _rounds_backward(one_round: Callable[..., Array], residuals: Any, gradient: Array) -> tuple[Any, ...]:
    pull_back, rounds, routes, operands = residuals

    def add(round_index: Array, totals: Any) -> Any:
        return jax.tree.map(jnp.add, totals, jax.vjp(partial(one_round, round_index, routes), *operands)[1](gradient))

    return None, None, lax.fori_loop(1, rounds, add, pull_back(gradient))


_in_rounds.defvjp(_rounds_forward, _rounds_backward)
