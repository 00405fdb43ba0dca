"""How much of each source a run has trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maxtext.data.supply import Supplies
from maxtext.data.windows import Piece

PARTS = 2**10  # Of an item, so that a part of a document counts, and sums are the same in any order.


def of_rows(rows: Sequence[Sequence[Piece]], sources: int) -> np.ndarray:
    """[row, source, 2]: tokens, and parts of items."""
    found = [[[0, 0] for _ in range(sources)] for _ in rows]
    for sums, pieces in zip(found, rows, strict=True):
        for source, _, start, size, total, *_ in pieces:
            sums[source][0] += size
            sums[source][1] += PARTS * (start + size) // total - PARTS * start // total
    return np.array(found, np.int32).reshape(len(rows), sources, 2)


class Meter:
    def __init__(self, supplies: Supplies, saved: Mapping[str, Any]) -> None:
        self.supplies, self.keys, self.earlier = supplies, supplies.keys, saved
        self.totals = np.array([saved.get(key, (0, 0)) for key in self.keys], np.int64)

    def add(self, rows: Any) -> dict[str, float]:
        """Takes `of_rows` for a whole step, and gives the running totals as metrics."""
        self.totals = self.totals + np.reshape(rows, (-1, *self.totals.shape)).sum(0)
        record: dict[str, float] = {}
        for supply, tokens, epochs in zip(self.supplies, self.totals[:, 0].tolist(), self.epochs.tolist(), strict=True):
            record |= {f"data/{supply.name}/tokens": tokens, f"data/{supply.name}/epochs": epochs}
        return record

    @property
    def epochs(self) -> np.ndarray:
        return self.totals[:, 1] / PARTS / [supply.per_epoch for supply in self.supplies]

    @property
    def saved(self) -> dict[str, Any]:
        """For a checkpoint. A source that has left the mixture stays in it."""
        return {**self.earlier, **dict(zip(self.keys, self.totals.tolist(), strict=True))}
