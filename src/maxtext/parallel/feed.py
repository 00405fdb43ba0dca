"""Puts the rows of a batch on the devices. A process needs only those of its own devices."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np


class Feed:
    def __init__(self, sides: tuple[int, ...], sharding: jax.NamedSharding) -> None:
        """Rows are folded into `sides`, in order."""
        self.sides, self.sharding = sides, sharding
        self.numbers = np.arange(math.prod(sides)).reshape(sides)

    @cached_property
    def own(self) -> Sequence[int]:
        indices = self.sharding.addressable_devices_indices_map(self.sides).values()
        return sorted({int(row) for index in indices for row in self.numbers[index].flat})

    def shape(self, array: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.sides, *array.shape[1:]), array.dtype, sharding=self.sharding)

    def put_all(self, batch: Any) -> Any:
        """Rows that are missing at the end are padding."""

        def own(array: np.ndarray) -> np.ndarray:
            spare = self.numbers.size - len(array)
            array = np.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1)) if spare else array
            return array if self.sharding.is_fully_addressable else array[self.own]

        return self.put_own(jax.tree.map(own, batch))

    def put_own(self, batch: Any) -> Any:
        if self.sharding.is_fully_addressable:
            return jax.device_put(jax.tree.map(lambda x: x.reshape(self.shape(x).shape), batch), self.sharding)
        places = np.searchsorted(self.own, self.numbers)

        def put(array: np.ndarray) -> jax.Array:
            def part(index: Any) -> np.ndarray:
                return array[places[index[: len(self.sides)]]]

            return jax.make_array_from_callback(self.shape(array).shape, self.sharding, part)

        return jax.tree.map(put, batch)

    def shared(self, array: np.ndarray) -> Any:
        """Takes an entry for each of this process's rows. Every process can read the result, which has all."""
        if self.sharding.is_fully_addressable:
            return array
        return self._replicate(Feed.put_own(self, array))

    def in_runs(self) -> "Feed":
        """A feed for which each process reads one run of consecutive rows, and not a few of every micro-batch."""
        return self if self.sharding.is_fully_addressable or self.sides[-2] == 1 else _InRuns(self)

    @cached_property
    def _replicate(self) -> Any:
        return jax.jit(lambda array: array, out_shardings=jax.NamedSharding(self.sharding.mesh, jax.P()))


class _InRuns(Feed):
    """The devices exchange the rows, which are tiny beside a step's other traffic."""

    def __init__(self, feed: Feed) -> None:
        (*outer, passes, rows), (*leading, _, last) = feed.sides, feed.sharding.spec
        super().__init__((*outer, passes * rows), jax.NamedSharding(feed.sharding.mesh, jax.P(*leading, last)))

        def fold(array: jax.Array) -> jax.Array:
            return array.reshape(*feed.sides, *array.shape[len(self.sides) :])

        self.fold = jax.jit(lambda batch: jax.tree.map(fold, batch), out_shardings=feed.sharding)

    def put_own(self, batch: Any) -> Any:
        return self.fold(super().put_own(batch))
