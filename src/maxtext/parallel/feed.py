"""Puts the sequences of a batch on the devices. A process needs only those of its own devices."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np


class Feed:
    """Transfers host arrays [sequence, ...] to a sharding whose leading dimensions hold the batch."""

    def __init__(self, dims: tuple[int, ...], sharding: jax.NamedSharding) -> None:
        """The batch dimension is reshaped to `dims`, in row-major order."""
        self.dims, self.sharding = dims, sharding
        self.numbers = np.arange(math.prod(dims)).reshape(dims)

    @cached_property
    def own(self) -> Sequence[int]:
        """The sorted indices of the sequences that this process's devices hold."""
        indices = self.sharding.addressable_devices_indices_map(self.dims).values()
        return sorted({int(sequence) for index in indices for sequence in self.numbers[index].flat})

    def shape(self, array: np.ndarray) -> jax.ShapeDtypeStruct:
        """Returns the shape and sharding that a host array has on the devices."""
        return jax.ShapeDtypeStruct((*self.dims, *array.shape[1:]), array.dtype, sharding=self.sharding)

    def put_all(self, batch: Any) -> Any:
        """Transfers a global batch. Sequences that are missing at the end become padding."""

        def own(array: np.ndarray) -> np.ndarray:
            missing = self.numbers.size - len(array)
            array = np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1)) if missing else array
            return array if self.sharding.is_fully_addressable else array[self.own]

        return self.put_own(jax.tree.map(own, batch))

    def put_own(self, batch: Any) -> Any:
        """Transfers a batch that has only this process's sequences, in the order of `own`."""
        if self.sharding.is_fully_addressable:
            return jax.device_put(jax.tree.map(lambda x: x.reshape(self.shape(x).shape), batch), self.sharding)
        local_indices = np.searchsorted(self.own, self.numbers)

        def put(array: np.ndarray) -> jax.Array:
            def part(index: Any) -> np.ndarray:
                return array[local_indices[index[: len(self.dims)]]]

            return jax.make_array_from_callback(self.shape(array).shape, self.sharding, part)

        return jax.tree.map(put, batch)

    def shared(self, array: np.ndarray) -> Any:
        """Gathers an array with an entry for each of this process's sequences into one that every process can read."""
        if self.sharding.is_fully_addressable:
            return array
        return self._replicate(Feed.put_own(self, array))

    def contiguous(self) -> "Feed":
        """Returns a feed for which each process reads consecutive sequences, and not a few of every micro-batch."""
        return self if self.sharding.is_fully_addressable or self.dims[-2] == 1 else _ContiguousFeed(self)

    @cached_property
    def _replicate(self) -> Any:
        return jax.jit(lambda array: array, out_shardings=jax.NamedSharding(self.sharding.mesh, jax.P()))


class _ContiguousFeed(Feed):
    """A feed whose devices exchange the sequences after the transfer. They are tiny beside a step's other traffic."""

    def __init__(self, feed: Feed) -> None:
        (*outer, micro_batches, sequences), (*leading, _, last) = feed.dims, feed.sharding.spec
        super().__init__(
            (*outer, micro_batches * sequences), jax.NamedSharding(feed.sharding.mesh, jax.P(*leading, last))
        )

        def fold(array: jax.Array) -> jax.Array:
            return array.reshape(*feed.dims, *array.shape[len(self.dims) :])

        self.fold = jax.jit(lambda batch: jax.tree.map(fold, batch), out_shardings=feed.sharding)

    def put_own(self, batch: Any) -> Any:
        return self.fold(super().put_own(batch))
