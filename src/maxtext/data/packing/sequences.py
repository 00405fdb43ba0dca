"""From tokenized documents to rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


def split(document: np.ndarray, length: int, truncate: bool) -> Iterator[np.ndarray]:
    """Pieces that fill at most `length` positions. Neighbours share a token, so no target is lost."""
    for start in range(0, min(len(document) - 1, length) if truncate else len(document) - 1, length):
        yield document[start : start + length + 1]


class FirstFit(Generic[T]):
    """Puts each piece in the first row that has room for it. A `max_segments` that is not positive sets no limit."""

    def __init__(self, length: int, max_segments: int) -> None:
        self.length, self.max_segments, self.tokens = length, max_segments, 0
        self.rows: list[list[T]] = []
        self.room = np.full(64, length, np.int32)  # It always reaches beyond the last row.

    def add(self, piece: T, need: int) -> None:
        rows = self.rows
        alone = need == self.length or self.max_segments == 1
        index = len(rows) if alone else int((self.room[: len(rows) + 1] >= need).argmax())
        if index == len(rows):
            rows.append([])
            if len(rows) == len(self.room):
                self.room = np.pad(self.room, (0, len(rows)), constant_values=self.length)
        rows[index].append(piece)
        self.room[index] = 0 if len(rows[index]) == self.max_segments else self.room[index] - need
        self.tokens += need


def pack(pieces: Iterable[np.ndarray], length: int, max_segments: int) -> Sequence[list[np.ndarray]]:
    fit: FirstFit[np.ndarray] = FirstFit(length, max_segments)
    for piece in pieces:
        fit.add(piece, len(piece) - 1)
    return fit.rows
