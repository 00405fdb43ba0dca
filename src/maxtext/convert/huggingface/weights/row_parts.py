"""Tables that a Hugging Face class saves as several tensors, each with some of the rows."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np


def part_name(tensor: str, number: int) -> str:
    return f"{tensor.removesuffix('.weight')}.shard_{number}.weight"


def part_rows(rows: int, parts: int) -> list[int]:
    """Returns the rows in each part as torch.chunk cuts them, which may give fewer parts than were asked for."""
    most = -(-rows // parts)
    return [min(most, rows - start) for start in range(0, rows, most)]


def overlaps(sizes: Sequence[int], rows: slice) -> Iterator[tuple[int, slice, slice]]:
    """Yields the number of each part that has some of `rows`, with their place in that part and in `rows`."""
    for number, (first, end) in enumerate(itertools.pairwise(itertools.accumulate(sizes, initial=0))):
        if (start := max(first, rows.start)) < (stop := min(end, rows.stop)):
            yield number, slice(start - first, stop - first), slice(start - rows.start, stop - rows.start)


class RowParts(NamedTuple):
    """A stored table that is read from its parts on demand."""

    parts: Sequence[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:]

    @property
    def dtype(self) -> str:
        return self.parts[0].dtype

    def read(self, index: tuple[Any, ...]) -> np.ndarray:
        found = overlaps([part.shape[0] for part in self.parts], index[0])
        return np.concatenate([self.parts[number].read((rows, *index[1:])) for number, rows, _ in found])


def join_parts(stored: dict[str, Any], tensor: str) -> None:
    """Replaces the parts of `tensor` in `stored` by the whole, if there are any and they fit together."""
    names = list(itertools.takewhile(stored.__contains__, (part_name(tensor, number) for number in itertools.count())))
    kinds = {(len(stored[name].shape), stored[name].shape[1:], stored[name].dtype) for name in names}
    if len(kinds) == 1 and stored[names[0]].shape and tensor not in stored:
        stored[tensor] = RowParts([stored.pop(name) for name in names])
