"""Reads a checkpoint's weights on the host, a block at a time. It verifies them, and merges their LoRA adapters."""

from collections.abc import Iterator, Sequence

import numpy as np

from maxtext.checkpoint import checksums
from maxtext.checkpoint.adapters import scaled
from maxtext.checkpoint.arrays import Arrays, blocks
from maxtext.specs.lora import ARRAYS, A

Index = tuple[slice, ...]


class WeightReader:
    """Reads the stored array `name`. If it `merges`, a matrix comes in float32 with any adapter added."""

    def __init__(self, arrays: Arrays, name: str, merges: bool = True) -> None:
        self.store = arrays.open(name)
        self._arrays, self._name, self._checksum = arrays, name, 0
        self._factors = adapter_factors(arrays, name) if merges else None

    def blocks(self, lengths: Sequence[int]) -> Iterator[tuple[Index, np.ndarray]]:
        """Yields each block of these `lengths` with its index, and verifies the array after the last."""
        for index in blocks(self.store.shape, lengths):
            yield index, self.read(index)
        self.verify()

    def read(self, index: Index) -> np.ndarray:
        """Returns one block, and adds it to the checksum."""
        (block,) = self._arrays.read(self.store[index])
        self._checksum += checksums.of_block(block, [part.start for part in index], self.store.shape)
        if not self._factors:
            return block
        (a, b), (*outer, rows, columns) = self._factors, index
        merged = a[(*outer, rows)] @ b[(*outer, slice(None), columns)]
        merged += block
        return merged

    def verify(self) -> None:
        """Raises if the array is damaged. Each element must have been read exactly once."""
        self._arrays.verify(self._name, self._checksum % checksums.MODULUS)


def adapter_factors(arrays: Arrays, matrix: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns A, and B times the scale, of the stored array `matrix`, or None if it has no adapter."""
    if f"{matrix}.{A}" not in arrays.names:
        return None
    a, b, scale = (_whole(arrays, f"{matrix}.{array}") for array in ARRAYS)
    return a, scaled(b, scale)


def _whole(arrays: Arrays, name: str) -> np.ndarray:
    reader = WeightReader(arrays, name, merges=False)
    ((_, whole),) = reader.blocks(reader.store.shape)
    return whole
