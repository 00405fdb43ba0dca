"""Packs pieces of documents into sequences, first-fit."""

from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


class FirstFit(Generic[T]):
    """Puts each piece in the first sequence that has space for it. A `max_segments` of 0 or less sets no limit."""

    def __init__(self, length: int, max_segments: int) -> None:
        self.length, self.max_segments, self.tokens = length, max_segments, 0
        self.sequences: list[list[T]] = []
        self.free = np.full(64, length, np.int32)  # It always reaches beyond the last sequence.

    def add(self, piece: T, need: int) -> None:
        sequences = self.sequences
        alone = need == self.length or self.max_segments == 1
        index = len(sequences) if alone else int((self.free[: len(sequences) + 1] >= need).argmax())
        if index == len(sequences):
            sequences.append([])
            if len(sequences) == len(self.free):
                self.free = np.pad(self.free, (0, len(sequences)), constant_values=self.length)
        sequences[index].append(piece)
        self.free[index] = 0 if len(sequences[index]) == self.max_segments else self.free[index] - need
        self.tokens += need
