"""Collectives among some of the devices of the expert axis, for use inside a shard_map."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array, custom_vjp, lax
from jax.custom_batching import sequential_vmap

AXIS = "expert"


class Runs(NamedTuple):
    """The runs of rows that a ragged all-to-all copies, each as [peer, run], in the order of its arguments."""

    input_offsets: Array
    send_sizes: Array
    output_offsets: Array
    recv_sizes: Array


@dataclass(frozen=True)
class Peers:
    """Groups of `count` devices that lie `stride` apart along the axis."""

    count: int
    stride: int = 1

    @property
    def own_index(self) -> Array:
        return lax.axis_index(AXIS) // self.stride % self.count

    def all_gather(self, x: Array) -> Array:
        return self.call(lambda x, **group_options: lax.all_gather(x, **group_options), x)

    def all_to_all(self, x: Array) -> Array:
        """Splits the first dimension of x into equal parts, and exchanges one with each peer."""
        return _all_to_all(self, x)

    def ragged_all_to_all(self, x: Array, rows: int, out: Runs, back: Runs) -> Array:
        """Sends the runs `out` of x [row, width] into a buffer of `rows` rows, whose other rows are undefined.

        `back` is the reverse of `out`, for the gradient.
        """
        return _ragged_all_to_all(self, rows, x, out, back)

    def call(self, collective: Callable[..., Array], *operands: Array) -> Array:
        """Runs a collective within each group of peers."""
        devices = np.arange(lax.axis_size(AXIS))
        groups = devices.reshape(-1, self.count, self.stride).swapaxes(1, 2).reshape(-1, self.count).tolist()
        group_options = {"axis_index_groups": groups} if len(groups) > 1 else {}
        # Pipelines and DiLoCo map their layers, and jax 0.10 cannot map a collective that has groups.
        return sequential_vmap(lambda *arrays: collective(*arrays, axis_name=AXIS, **group_options))(*operands)


@partial(custom_vjp, nondiff_argnums=(0,))
def _all_to_all(peers: Peers, x: Array) -> Array:
    parts = x.reshape(peers.count, -1, *x.shape[1:])
    return peers.call(partial(lax.all_to_all, split_axis=0, concat_axis=0), parts).reshape(x.shape)


_all_to_all.defvjp(
    lambda peers, x: (_all_to_all(peers, x), None), lambda peers, _, gradient: (_all_to_all(peers, gradient),)
)


@partial(custom_vjp, nondiff_argnums=(0, 1))
def _ragged_all_to_all(peers: Peers, rows: int, x: Array, out: Runs, back: Runs) -> Array:
    def into_new_buffer(x: Array, *tables: Array, **group_options: Any) -> Array:
        # Made outside `call`, the buffer would be hoisted out of the scan over layers, and then copied for each.
        return lax.ragged_all_to_all(x, lax.empty((rows, x.shape[1]), x.dtype), *tables, **group_options)

    return peers.call(into_new_buffer, x, *(table.ravel() for table in out))


def _ragged_forward(peers: Peers, rows: int, x: Array, out: Runs, back: Runs) -> tuple[Array, Any]:
    # An array with no entries tells the backward pass how many rows there were.
    return _ragged_all_to_all(peers, rows, x, out, back), (np.zeros((len(x), 0), np.float32), out, back)


def _ragged_backward(peers: Peers, rows: int, residuals: Any, gradient: Array) -> tuple[Any, ...]:
    sent, out, back = residuals
    return _ragged_all_to_all(peers, len(sent), gradient, back, out), None, None


_ragged_all_to_all.defvjp(_ragged_forward, _ragged_backward)
