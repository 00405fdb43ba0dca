"""Defines the orders in which a source's items are read. Each depends only on the number of items and the seed."""

import bisect
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from maxtext.data.mixing import small_shuffle


class Order(Protocol):
    """Maps each position in all epochs of a source to the index of an item."""

    def __len__(self) -> int: ...

    def __getitem__(self, position: int) -> int: ...


class GrainOrder:
    """A new permutation for each epoch, computed an entry at a time. No seed means no shuffle.

    It is the order of Grain's `MapDataset.shuffle`, without the data set around it, which takes most of the time.
    """

    def __init__(self, items: int, epochs: int, seed: int | None) -> None:
        self.items, self.epochs, self.seed = items, epochs, seed
        if seed is not None and items > small_shuffle.MOST_ITEMS:
            from grain.experimental import index_shuffle  # It takes a second to import.

            self.shuffle = index_shuffle
        # Grain's cipher has log2 of the last index as its bits, rounded up to an even number of 16 or more. That is one
        # too few if the last index is 4**8, 4**9 and so on: it is read as 0, and never comes out. So it stays in place.
        last = items - 1
        self.shuffled = last if last >= 4**8 and last.bit_count() == 1 and last.bit_length() % 2 else items

    def __len__(self) -> int:
        return self.items * self.epochs

    def __getitem__(self, position: int) -> int:
        epoch, index = divmod(position, self.items)
        if epoch >= self.epochs:
            raise IndexError(position)
        if self.seed is None or index == self.shuffled:
            return index
        seed = (self.seed + epoch) % 2**32
        if self.items <= small_shuffle.MOST_ITEMS:
            return int(small_shuffle.permutation(self.items, seed)[index]) if self.items > 1 else 0
        return self.shuffle(index, self.shuffled - 1, seed, 4)


class BlockOrder:
    """Shuffles the blocks, and then the items within each `together` blocks. `starts` ends with the number of items."""

    def __init__(self, starts: Sequence[int], together: int, epochs: int, seed: int) -> None:
        self.starts, self.together, self.epochs, self.seed = starts, together, epochs, seed
        self.arrangement = lru_cache(maxsize=2)(self._arrangement)

    def __len__(self) -> int:
        return self.starts[-1] * self.epochs

    def __getitem__(self, position: int) -> int:
        epoch, index = divmod(position, self.starts[-1])
        blocks, starts = self.arrangement(epoch)
        first = (bisect.bisect_right(starts, index) - 1) // self.together * self.together
        low, high = starts[first], starts[min(first + self.together, len(blocks))]
        index = low + GrainOrder(high - low, 1, self.seed + epoch + first)[index - low]
        place = bisect.bisect_right(starts, index) - 1
        return self.starts[blocks[place]] + index - starts[place]

    def _arrangement(self, epoch: int) -> tuple[list[int], list[int]]:
        blocks = np.random.RandomState([self.seed, epoch]).permutation(len(self.starts) - 1)
        return blocks.tolist(), [0, *np.diff(self.starts)[blocks].cumsum().tolist()]


class OlmoCoreOrder:
    """The order of OLMo-core's loader: NumPy's shuffle with the seed plus the epoch, less an incomplete last batch."""

    def __init__(self, items: int, epochs: int, seed: int | None, batch: int, run: int = 1) -> None:
        """The shuffle moves runs of `run` neighbours."""
        self.items, self.epochs, self.seed, self.run = items, epochs, seed, run
        self.used = items - items % batch
        self.permutation = lru_cache(maxsize=1)(self._permutation)

    def __len__(self) -> int:
        return self.used * self.epochs

    def __getitem__(self, position: int) -> int:
        epoch, index = divmod(position, self.used)
        if self.seed is None:
            return index
        return int(self.permutation(self.seed + epoch + 1)[index // self.run]) * self.run + index % self.run

    def _permutation(self, seed: int) -> np.ndarray:
        indices = np.arange(self.items // self.run, dtype=np.uint32)
        np.random.Generator(np.random.PCG64(seed)).shuffle(indices)
        return indices
