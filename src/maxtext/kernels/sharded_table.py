"""Looks rows up in a table that every device has a part of, and that is never gathered.

A device asks each other device once for each of its distinct rows that the other holds. The requests travel in buffers
of a fixed size, in as many rounds as the fullest needs. So the traffic follows the tokens, and no row is ever dropped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from maxtext.kernels.embedding import lookup, splits_evenly
from maxtext.kernels.segment_sum import added_to_rows, segment_sum
from maxtext.parallel.rules import Rules
from maxtext.specs.sharding import Axes

HEADROOM = 1.5  # A buffer's size, as a multiple of an even share of the requests.


@dataclass(frozen=True)
class Exchange:
    """The sizes and axes of an exchange of rows."""

    axes: Axes  # Those that split the rows.
    devices: int
    rows: int  # On each device.
    capacity: int  # The requests from one device to another in a round.
    dtype: Any  # In which the rows travel.


class Requests(NamedTuple):
    """Where each of a device's wanted rows is. Equal rows have the same place in their owner's queue."""

    owners: Array
    rows: Array  # Among those of the owner.
    places: Array
    longest_queue: Array  # Of all devices, as they take the same number of rounds.


def look_up(table: Array, offsets: Sequence[int], rows: Array, dtype: Any, rules: Rules) -> Array:
    """Returns table[offsets + rows] as [sequence, token, head, column], for rows [sequence, token, head].

    There is an offset for each head. Those sums may exceed 32 bits, and are never formed.
    """
    row_axes, column_axes = rules.table_axes(table.shape)
    devices = rules.size(row_axes)
    held = len(table) // devices
    first_owners, first_rows = np.array([divmod(offset, held) for offset in offsets], np.uint32).T

    def per_device(shard: Array, rows: Array) -> Array:
        rows = lax.all_gather(rows, column_axes) if column_axes else rows
        further, own = jnp.divmod(first_rows + rows.astype(jnp.uint32), np.uint32(held))
        owners, own = (first_owners + further).astype(jnp.int32), own.astype(jnp.int32)
        if devices == 1:
            vectors = lookup(shard, own).astype(dtype)
        else:
            capacity = int(HEADROOM * rows.size / devices) + 1
            exchange = Exchange(row_axes, devices, held, capacity, dtype)
            requests = _queued(owners.ravel(), own.ravel(), rules.lockstep_axes)
            vectors = _fetched(exchange, shard, requests).reshape(*rows.shape, -1)
        return lax.all_to_all(vectors, column_axes, 0, 4, tiled=True)[0] if column_axes else vectors

    tokens = rules.stream if splits_evenly(rows, rules) else PartitionSpec()  # Or every device asks for all of them.
    return rules.shard_map(per_device, [PartitionSpec(row_axes, column_axes), tokens], tokens)(table, rows)


def _queued(owners: Array, rows: Array, lockstep: Axes) -> Requests:
    """Numbers the distinct rows of each owner from 0."""
    sorted_owners, sorted_rows, order = lax.sort((owners, rows, jnp.arange(len(rows))), num_keys=2)
    new_owner = jnp.diff(sorted_owners, prepend=-1) != 0
    distinct = jnp.cumsum(new_owner | (jnp.diff(sorted_rows, prepend=-1) != 0))
    places = distinct - lax.cummax(jnp.where(new_owner, distinct, 0))
    unsorted = jnp.zeros_like(places).at[order].set(places, unique_indices=True)
    return Requests(owners, rows, unsorted, lax.pmax(places.max(), lockstep) + 1)


def _in_rounds(
    exchange: Exchange, requests: Requests, body: Callable[[Array, Array, Array], Array], total: Array
) -> Array:
    """Returns `total` after `body(total, slots, asked)` of each round.

    `slots` has each request's index in the round's buffers, or their size if it is not in this round. `asked`
    has the rows that the others want from this device, with -1 in the free slots.
    """
    size = exchange.devices * exchange.capacity

    def one_round(number: Array, total: Array) -> Array:
        turns, places = jnp.divmod(requests.places, exchange.capacity)
        slots = jnp.where(turns == number, requests.owners * exchange.capacity + places, size)
        wanted = jnp.full(size, -1).at[slots].max(requests.rows, mode="drop")
        return body(total, slots, _swapped(exchange, wanted))

    return lax.fori_loop(0, -(-requests.longest_queue // exchange.capacity), one_round, total)


def _swapped(exchange: Exchange, buffers: Array) -> Array:
    """Sends the nth equal part of `buffers` to device n, and returns what arrives in its place."""
    return lax.all_to_all(buffers, exchange.axes, 0, 0, tiled=True)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fetched(exchange: Exchange, shard: Array, requests: Requests) -> Array:
    def fetch(vectors: Array, slots: Array, asked: Array) -> Array:
        return vectors + lookup(_swapped(exchange, lookup(shard, asked).astype(exchange.dtype)), slots)

    return _in_rounds(exchange, requests, fetch, jnp.zeros((len(requests.rows), shard.shape[1]), exchange.dtype))


def _sent_back(exchange: Exchange, saved: tuple[Array, Requests], gradient: Array) -> tuple[Array, None]:
    """Returns the gradient of the device's rows, to which each device sends one sum for each row that it asked for."""
    shard, requests = saved

    def send(total: Array, slots: Array, asked: Array) -> Array:
        sums = segment_sum(gradient.astype(jnp.float32), slots, len(asked))
        return added_to_rows(total, _swapped(exchange, sums), asked)

    return _in_rounds(exchange, requests, send, jnp.zeros_like(shard)), None


_fetched.defvjp(lambda exchange, shard, requests: (_fetched(exchange, shard, requests), (shard, requests)), _sent_back)
