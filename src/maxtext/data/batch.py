"""What a step trains on."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

# A row is a list of pieces of documents. A piece of n tokens fills n - 1 positions, each token predicting the next.
Row = Sequence[np.ndarray]
NO_TARGET = -1  # Ends a piece whose last real token goes through the model, but predicts nothing.


def masked(ids: np.ndarray) -> np.ndarray:
    """How a piece holds tokens that the model reads, but that are no targets. Doing it again gives the ids."""
    return -2 - ids


class Batch(NamedTuple):
    """Arrays of [row, token], except where stated. Padding is known by `padding_mask`, and never by its token id."""

    inputs: Any
    targets: Any
    padding_mask: Any  # True where the input is a token of the data.
    loss_mask: Any  # True where the target adds to the loss.
    weight: Any  # [row]: a factor on the row's losses.
    share: Any  # [row]: what the row adds to the divisor of the loss. Usually its number of counted targets.
    positions: Any = None  # None when a row is one document, whose positions are 0, 1, 2, ...
    segments: Any = None  # Documents are numbered from 1, and padding is 0. None along with `positions`.


def assemble(rows: Sequence[Row], size: int, length: int, packed: bool) -> Batch:
    """A batch of `size` rows. Those beyond the ones given are all padding."""
    inputs, targets, positions, segments = np.zeros((4, size, length), np.int32)
    counting = np.arange(length, dtype=np.int32)
    for index, row in enumerate(rows):
        start = 0
        for segment, piece in enumerate(row, start=1):
            span = index, slice(start, start + len(piece) - 1)
            inputs[span], targets[span] = piece[:-1], piece[1:]
            segments[span] = segment
            if packed:
                positions[span] = counting[: len(piece) - 1]
            start += len(piece) - 1
    padding_mask = segments > 0
    loss_mask = padding_mask & (targets >= 0)
    if targets.min(initial=0) < NO_TARGET or inputs.min(initial=0) < NO_TARGET:
        inputs, targets = (np.where(ids < NO_TARGET, masked(ids), ids) for ids in (inputs, targets))
    losses = loss_mask, np.ones(size, np.float32), loss_mask.sum(1, dtype=np.int32)
    return Batch(
        inputs, np.maximum(targets, 0, out=targets), padding_mask, *losses, *((positions, segments) if packed else ())
    )


def rebatched(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Yields the rows that are not all padding, in batches of `size`. The last is padded."""

    def joined(parts: Sequence[Batch], padding: int) -> Batch:
        def whole(arrays: Sequence[np.ndarray]) -> np.ndarray:
            return np.concatenate([*arrays, np.zeros_like(arrays[0], shape=(padding, *arrays[0].shape[1:]))])

        return Batch(*(None if arrays[0] is None else whole(arrays) for arrays in zip(*parts, strict=True)))

    parts, room = list[Batch](), size
    for batch in batches:
        left = np.flatnonzero(batch.padding_mask.any(1))
        while len(left):
            taken, left = left[:room], left[room:]
            parts.append(Batch(*(None if array is None else array[taken] for array in batch)))
            if not (room := room - len(taken)):
                yield joined(parts, 0)
                parts, room = [], size
    if parts:
        yield joined(parts, room)
