"""From tokenized documents to rows."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np


def split(document: np.ndarray, length: int, truncate: bool) -> Iterator[np.ndarray]:
    """Pieces that fill at most `length` positions. Neighbours share a token, so no target is lost."""
    for start in range(0, min(len(document) - 1, length) if truncate else len(document) - 1, length):
        yield document[start : start + length + 1]


def pack(pieces: Iterable[np.ndarray], length: int, max_segments: int) -> Sequence[list[np.ndarray]]:
    """Puts each piece in the first row that has room for it. A `max_segments` that is not positive sets no limit."""
    pieces = list(pieces)
    rows: list[list[np.ndarray]] = []
    room = np.full(len(pieces), length, np.int32)
    for piece in pieces:
        need = len(piece) - 1
        index = len(rows) if need == length or max_segments == 1 else int(np.argmax(room[: len(rows) + 1] >= need))
        if index == len(rows):
            rows.append([])
        rows[index].append(piece)
        room[index] = 0 if len(rows[index]) == max_segments else room[index] - need
    return rows
