"""Interleaves weighted sources. What stands at a position is computed from the weights, without reading anything."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from maxtext.errors import note

READ = "read."  # In a cursor: the items of a source that earlier mixtures of the run have used, by its fingerprint.


class Part(NamedTuple):
    fingerprint: str
    weight: int
    items: int  # In an epoch.
    epoch_of: Callable[[int], int] | None = None  # Of a place in its order, if its epochs can differ in length.
    spare: int = 0  # The epochs that it may be read beyond the mixture's.

    def epoch(self, place: int) -> int:
        return (self.epoch_of(place) if self.epoch_of else place // self.items) - self.spare


class Mixture:
    """An epoch ends when any source has been read once more. The others go on from where they are."""

    def __init__(self, parts: Sequence[Part], cursor: Mapping[str, int]) -> None:
        self.parts, self.total = parts, sum(part.weight for part in parts)
        self.earlier = {key: count for key, count in cursor.items() if key.startswith(READ)}
        self.skipped = [self.earlier.get(READ + part.fingerprint, 0) for part in parts]

    def __getitem__(self, position: int) -> tuple[int, int]:
        """The source, and the position in that source's own order."""
        left = self.total
        for number, part in enumerate(self.parts):
            taken = position * part.weight // left
            if (position + 1) * part.weight // left > taken:
                return number, self.skipped[number] + taken
            position, left = position - taken, left - part.weight
        raise AssertionError("The last source takes what is left.")

    def read(self, position: int) -> list[int]:
        """The items of each source before this position."""
        counts, left = [], self.total
        for part, skipped in zip(self.parts, self.skipped, strict=True):
            taken = position * part.weight // left
            counts.append(skipped + taken)
            position, left = position - taken, left - part.weight
        return counts

    def epoch(self, position: int) -> int:
        return max(part.epoch(count - 1) for count, part in zip(self.read(position + 1), self.parts, strict=True))

    def stretch(self, position: int, epochs: int, apart: bool = True) -> tuple[int, range]:
        """A number, and the positions from here that may share a window or a batch.

        One source's epochs can be kept `apart`. A mixture's are not, as a small source would leave mostly padding.
        """
        if (epoch := self.epoch(position)) >= epochs:
            return epoch, range(0)
        if len(self.parts) > 1 or not apart:
            return 0, range(position, self.end(epochs - 1))
        return epoch, range(position, self.end(epoch))

    def end(self, epoch: int) -> int:
        """The first position after this epoch."""
        return bisect.bisect_right(range(2**62), epoch, key=self.epoch)


def announce(parts: Sequence[Part], patterns: Sequence[str]) -> None:
    if len(parts) > 1:
        part, name = min(zip(parts, patterns, strict=True), key=lambda pair: pair[0].items / pair[0].weight)
        length = Mixture(parts, {}).end(0)
        note(f"an epoch of the mixture is {length:,} documents or rows, as {name} has only {part.items:,}")


def identity(parts: Sequence[Part]) -> Any:
    return parts[0].fingerprint if len(parts) == 1 else [[part.fingerprint, part.weight] for part in parts]


def described(saved: Any, cursor: Mapping[str, int]) -> Mixture:
    """Returns the mixture with the identity `saved`, which knows its order of sources but not their epochs."""
    pairs = [(saved, 1)] if isinstance(saved, str) else saved
    return Mixture([Part(fingerprint, weight, 1) for fingerprint, weight in pairs], cursor)


def handed_on(saved: Any, cursor: Mapping[str, int], position: int) -> dict[str, int]:
    """The cursor at which another mixture starts, if the one with the identity `saved` ends at `position`."""
    old = described(saved, cursor)
    counts = zip(old.parts, old.read(position), strict=True)
    return old.earlier | {READ + part.fingerprint: count for part, count in counts}
