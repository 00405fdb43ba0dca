"""What a step trains on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# A row is a list of pieces of documents. A piece of n tokens fills n - 1 positions, each token predicting the next.
Row = Sequence[np.ndarray]


class Batch(NamedTuple):
    """Arrays of [row, token]. Padding is known by `counted`, and never by its token id."""

    inputs: Any
    targets: Any
    counted: Any  # True where the target adds to the loss.
    positions: Any = None  # None when a row is one document, whose positions are 0, 1, 2, ...
    segments: Any = None  # Documents are numbered from 1, and padding is 0. None along with `positions`.


def assemble(rows: Sequence[Row], size: int, length: int, packed: bool) -> Batch:
    """A batch of `size` rows. Those beyond the ones given are all padding."""
    inputs, targets, positions, segments = np.zeros((4, size, length), np.int32)
    for index, row in enumerate(rows):
        start = 0
        for segment, piece in enumerate(row, start=1):
            span = index, slice(start, start + len(piece) - 1)
            inputs[span], targets[span] = piece[:-1], piece[1:]
            positions[span], segments[span] = np.arange(len(piece) - 1), segment
            start += len(piece) - 1
    return Batch(inputs, targets, segments > 0, *((positions, segments) if packed else ()))
