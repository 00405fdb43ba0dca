"""How much of each source a run has trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maxtext.data.mixing.data_source import DataSources
from maxtext.data.packing.windows import Overlong, Piece

PARTS = 2**10  # Of an item, so that a part of a document counts, and sums are the same in any order.
OVERLONG = ("shortened_conversations", "skipped_conversations")


def of_rows(rows: Sequence[Sequence[Piece]], sources: int) -> np.ndarray:
    """[row, source, 2]: tokens, and parts of items."""
    found = [[[0, 0] for _ in range(sources)] for _ in rows]
    for sums, pieces in zip(found, rows, strict=True):
        for source, _, start, size, total, *_ in pieces:
            sums[source][0] += size
            sums[source][1] += PARTS * (start + size) // total - PARTS * start // total
    return np.array(found, np.int32).reshape(len(rows), sources, 2)


def with_overlong(usage: np.ndarray, rows: Sequence[Sequence[Overlong]]) -> np.ndarray:
    """Returns `of_rows` as [row, source, 4], with the conversations that were shortened and those skipped."""
    usage = np.pad(usage, ((0, 0), (0, 0), (0, 2)))
    for sums, overlong in zip(usage, rows, strict=True):
        for each in overlong:
            sums[each.source, 2 + each.skipped] += 1
    return usage


class Meter:
    def __init__(self, supplies: DataSources, saved: Mapping[str, Any]) -> None:
        self.supplies, self.keys, self.earlier = supplies, supplies.keys, saved
        columns = 4 if supplies.template else 2
        self.totals = np.array([[*saved.get(key, (0, 0)), 0, 0][:columns] for key in self.keys], np.int64)

    def add(self, rows: Any) -> dict[str, float]:
        """Takes `of_rows` for a whole step, and gives the running totals as metrics."""
        self.totals = self.totals + np.reshape(rows, (-1, *self.totals.shape)).sum(0)
        record: dict[str, float] = {}
        for supply, tokens, epochs in zip(self.supplies, self.totals[:, 0].tolist(), self.epochs.tolist(), strict=True):
            record |= {f"data/{supply.name}/tokens": tokens, f"data/{supply.name}/epochs": epochs}
            if supply.keeps_whole_turns:
                counts = zip(OVERLONG, self.totals[supply.number, 2:].tolist(), strict=True)
                record |= {f"data/{supply.name}/{name}": count for name, count in counts}
        return record

    @property
    def epochs(self) -> np.ndarray:
        return self.totals[:, 1] / PARTS / [supply.per_epoch for supply in self.supplies]

    @property
    def saved(self) -> dict[str, Any]:
        """For a checkpoint. A source that has left the mixture stays in it."""
        return {**self.earlier, **dict(zip(self.keys, self.totals.tolist(), strict=True))}
