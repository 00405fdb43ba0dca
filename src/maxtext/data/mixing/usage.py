"""Counts how much of each data source a run has trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maxtext.data.mixing.data_source import DataSources
from maxtext.data.packing.windows import Overlong, Piece

# Items are counted in whole parts, so that a piece of a document counts, and sums are the same in any order.
PARTS = 2**10
OVERLONG = ("shortened_conversations", "skipped_conversations")


def per_sequence(sequences: Sequence[Sequence[Piece]], sources: int) -> np.ndarray:
    """Returns an array [sequence, source, 2] of the tokens, and the parts of items, that each sequence has."""
    found = [[[0, 0] for _ in range(sources)] for _ in sequences]
    for sums, pieces in zip(found, sequences, strict=True):
        for source, _, start, size, total, *_ in pieces:
            sums[source][0] += size
            sums[source][1] += PARTS * (start + size) // total - PARTS * start // total
    return np.array(found, np.int32).reshape(len(sequences), sources, 2)


def add_held_out(usage: np.ndarray, sequences: Sequence[Sequence[int]]) -> None:
    """Counts each held-out document that a sequence has passed as an item of its source, so that an epoch ends at 1."""
    for sums, sources in zip(usage, sequences, strict=True):
        for source in sources:
            sums[source, 1] += PARTS


def with_overlong(usage: np.ndarray, sequences: Sequence[Sequence[Overlong]]) -> np.ndarray:
    """Extends `per_sequence` to [sequence, source, 4], with the shortened and the skipped conversations."""
    usage = np.pad(usage, ((0, 0), (0, 0), (0, 2)))
    for sums, overlong in zip(usage, sequences, strict=True):
        for each in overlong:
            sums[each.source, 2 + each.skipped] += 1
    return usage


class Meter:
    """Keeps each source's running totals, starting from those that a checkpoint has `saved`."""

    def __init__(self, sources: DataSources, saved: Mapping[str, Any]) -> None:
        self.sources, self.keys, self.earlier = sources, [source.key for source in sources], saved
        columns = 4 if sources.template else 2
        self.totals = np.array([[*saved.get(key, (0, 0)), 0, 0][:columns] for key in self.keys], np.int64)

    def add(self, sequences: Any) -> dict[str, float]:
        """Adds `per_sequence` of a whole step, and returns the running totals as metrics."""
        self.totals = self.totals + np.reshape(sequences, (-1, *self.totals.shape)).sum(0)
        record: dict[str, float] = {}
        for source, tokens, epochs in zip(self.sources, self.totals[:, 0].tolist(), self.epochs.tolist(), strict=True):
            record |= {f"data/{source.name}/tokens": tokens, f"data/{source.name}/epochs": epochs}
            if source.keeps_whole_turns:
                counts = zip(OVERLONG, self.totals[source.number, 2:].tolist(), strict=True)
                record |= {f"data/{source.name}/{name}": count for name, count in counts}
        return record

    @property
    def epochs(self) -> np.ndarray:
        """The number of epochs of each source so far."""
        return self.totals[:, 1] / PARTS / [source.per_epoch for source in self.sources]

    @property
    def saved(self) -> dict[str, Any]:
        """The totals as a checkpoint stores them. A source that has left the mixture keeps its entry."""
        return {**self.earlier, **dict(zip(self.keys, self.totals.tolist(), strict=True))}
