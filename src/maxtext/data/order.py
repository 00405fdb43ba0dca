"""Which item comes at each position of the stream. That depends on the number of items and the seed alone."""

from functools import lru_cache
from typing import Protocol

import numpy as np


class Order(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, position: int) -> int: ...


def grain_order(items: int, epochs: int, seed: int | None) -> Order:
    """A new permutation each epoch, computed an entry at a time. With no seed, the items in turn."""
    import grain  # Takes a second, which synthetic data need not pay.

    indices = grain.MapDataset.range(items)
    return (indices if seed is None else indices.shuffle(seed)).repeat(epochs)


class OlmoCoreOrder:
    """OLMo-core's loader: NumPy's shuffle with the seed plus the epoch, less the rows that fill no last batch."""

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
