"""Interleaves weighted sources. What stands at a position is computed from the weights, without reading anything."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from maxtext.errors import note

READ = "read."  # In a cursor: the items of a source that earlier mixtures of the run have used, by its fingerprint.


class WeightedSource(NamedTuple):
    """What an `Interleaving` knows of one source."""

    fingerprint: str
    weight: int
    items: int  # The number in an epoch.
    epoch_of: Callable[[int], int] | None = None  # Gives a place's epoch, if epochs can differ in length.
    extra_epochs: int = 0  # How many more epochs than the others it may be read for.

    def epoch(self, place: int) -> int:
        return (self.epoch_of(place) if self.epoch_of else place // self.items) - self.extra_epochs


class Interleaving:
    """An endless order of weighted sources.

    An epoch ends when any source has been read once more. The others go on from where they are.
    """

    def __init__(self, sources: Sequence[WeightedSource], cursor: Mapping[str, int]) -> None:
        self.sources, self.total = sources, sum(source.weight for source in sources)
        self.earlier = {key: count for key, count in cursor.items() if key.startswith(READ)}
        self.skipped = [self.earlier.get(READ + source.fingerprint, 0) for source in sources]

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Returns the number of the source at a position, and the place in that source's own order."""
        left = self.total
        for number, source in enumerate(self.sources):
            taken = position * source.weight // left
            if (position + 1) * source.weight // left > taken:
                return number, self.skipped[number] + taken
            position, left = position - taken, left - source.weight
        raise AssertionError("The last source takes what is left.")

    def read(self, position: int) -> list[int]:
        """Returns the number of items of each source before this position."""
        counts, left = [], self.total
        for source, skipped in zip(self.sources, self.skipped, strict=True):
            taken = position * source.weight // left
            counts.append(skipped + taken)
            position, left = position - taken, left - source.weight
        return counts

    def epoch(self, position: int) -> int:
        return max(source.epoch(count - 1) for count, source in zip(self.read(position + 1), self.sources, strict=True))

    def span(self, position: int, epochs: int, split_at_epochs: bool = True) -> tuple[int, range]:
        """Returns an epoch, and the positions from here on that may share a window or a batch.

        Only a single source can `split_at_epochs`. In a mixture, a small source would then leave mostly padding.
        """
        if (epoch := self.epoch(position)) >= epochs:
            return epoch, range(0)
        if len(self.sources) > 1 or not split_at_epochs:
            return 0, range(position, self.end(epochs - 1))
        return epoch, range(position, self.end(epoch))

    def end(self, epoch: int) -> int:
        """Returns the first position after this epoch."""
        return bisect.bisect_right(range(2**62), epoch, key=self.epoch)


def note_epoch_length(sources: Sequence[WeightedSource], patterns: Sequence[str]) -> None:
    """Tells the user how long an epoch of several sources is, and which source limits it."""
    if len(sources) > 1:
        source, name = min(zip(sources, patterns, strict=True), key=lambda pair: pair[0].items / pair[0].weight)
        length = Interleaving(sources, {}).end(0)
        note(f"an epoch of the mixture is {length:,} documents or sequences, as {name} has only {source.items:,}")


def identity(sources: Sequence[WeightedSource]) -> Any:
    """Returns what a checkpoint stores of the sources: one fingerprint, or the fingerprints with their weights."""
    return sources[0].fingerprint if len(sources) == 1 else [[source.fingerprint, source.weight] for source in sources]


def from_identity(saved: Any, cursor: Mapping[str, int]) -> Interleaving:
    """Returns the interleaving with the identity `saved`, which knows its order of sources but not their epochs."""
    pairs = [(saved, 1)] if isinstance(saved, str) else saved
    return Interleaving([WeightedSource(fingerprint, weight, 1) for fingerprint, weight in pairs], cursor)


def read_counts(saved: Any, cursor: Mapping[str, int], position: int) -> dict[str, int]:
    """Returns the cursor at which another mixture starts, if the one with the identity `saved` ends at `position`."""
    old = from_identity(saved, cursor)
    counts = zip(old.sources, old.read(position), strict=True)
    return old.earlier | {READ + source.fingerprint: count for source, count in counts}
