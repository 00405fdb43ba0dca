"""Keeps a metric's values by step in a temporary file, so that memory does not grow with the length of a run."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np

Block = tuple[np.ndarray, np.ndarray]  # Ascending positions, and their values.
END = 2**63 - 1  # Above every step.


class Extent(NamedTuple):
    """The number and the range of a series' steps."""

    points: int
    first: int
    last: int
    stride: int  # The longest distance between two steps, or 0 if there is only one step.


class Series:
    """One metric's values by step, stored in chunks."""

    def __init__(self, file: IO[bytes], shift: int = 0) -> None:
        """Starts an empty series. Several can share the `file`, but all chunks must be added before any is read."""
        self.file, self.shift = file, shift
        self.chunks: list[tuple[int, int, int, int]] = []  # The lowest and highest step, the offset and the length.

    def add(self, steps: np.ndarray, values: np.ndarray) -> None:
        """Appends a chunk, whose steps can be in any order. A step that is repeated has its last value."""
        self.chunks.append((int(steps.min()), int(steps.max()), self.file.seek(0, 2), len(steps)))
        self.file.write(steps.astype(np.int64).tobytes() + values.astype(np.float64).tobytes())

    def shifted(self, steps: int) -> "Series":
        """Returns a series with the same values, that many steps later."""
        moved = Series(self.file, self.shift + steps)
        moved.chunks = self.chunks
        return moved

    def between(self, start: int, stop: int) -> Block:
        """Returns the steps from `start` and below `stop`, with their values."""
        lows, highs = self._bounds
        parts = [self._chunk(number) for number in np.flatnonzero((lows < stop) & (highs >= start)).tolist()]
        steps = np.concatenate([np.empty(0, np.int64), *(part[0] for part in parts)])
        values = np.concatenate([np.empty(0), *(part[1] for part in parts)])
        inside = (steps >= start) & (steps < stop)
        steps, values = steps[inside], values[inside]
        if (steps[1:] > steps[:-1]).all():
            return steps, values
        steps, latest = np.unique(steps[::-1], return_index=True)
        return steps, values[::-1][latest]

    def blocks(self) -> Iterator[Block]:
        """Yields the whole series in order, in blocks that are never empty."""
        return (self.between(start, stop) for start, stop in self._windows)

    def at(self, steps: np.ndarray) -> np.ndarray:
        """Returns the values at these ascending steps, interpolated where the series has none."""
        first = max(np.searchsorted(self._starts, steps[0], "right") - 2, 0)
        return interpolated((self.between(*window) for window in self._windows[first:]), steps)

    @cached_property
    def extent(self) -> Extent:
        points, stride, steps = 0, 0, np.empty(0, np.int64)
        for more, _ in self.blocks():
            points, steps = points + len(more), np.concatenate([steps[-1:], more])
            stride = max(stride, int(np.diff(steps).max(initial=0)))
        return Extent(points, int(self._starts[0]), int(steps[-1]), stride)

    @cached_property
    def _bounds(self) -> Block:
        table = np.array(self.chunks, np.int64)
        return table[:, 0] + self.shift, table[:, 1] + self.shift

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.unique(self._bounds[0])

    @cached_property
    def _windows(self) -> list[tuple[int, int]]:
        return windows([self])

    def _chunk(self, number: int) -> Block:
        _, _, offset, length = self.chunks[number]
        self.file.seek(offset)
        content = self.file.read(16 * length)
        return np.frombuffer(content, np.int64, length) + self.shift, np.frombuffer(content, np.float64, -1, 8 * length)


def windows(several: Iterable[Series]) -> list[tuple[int, int]]:
    """Returns ranges of steps that cover all the series. In each range, a series has about one chunk at most."""
    starts = sorted({int(start) for series in several for start in series._starts})
    return list(itertools.pairwise([*starts, END]))


def interpolated(blocks: Iterable[Block], positions: np.ndarray) -> np.ndarray:
    """Returns the value at each ascending position, on the line through the two nearest points."""
    found, done = np.empty(len(positions)), 0
    xs = ys = np.empty(0)
    for more_xs, more_ys in blocks:
        xs, ys = np.concatenate([xs[-1:], more_xs]), np.concatenate([ys[-1:], more_ys])
        if len(xs) > 1:
            reached = max(int(np.searchsorted(positions, xs[-1], "right")), done)
            found[done:reached], done = _on_lines(xs, ys, positions[done:reached]), reached
        if done == len(positions):
            return found
    found[done:] = _on_lines(xs, ys, positions[done:])
    return found


def _on_lines(xs: np.ndarray, ys: np.ndarray, positions: np.ndarray) -> np.ndarray:
    after = np.minimum(np.maximum(np.searchsorted(xs, positions), 1), len(xs) - 1)
    x0, x1, y0, y1 = xs[after - 1], xs[after], ys[after - 1], ys[after]
    with np.errstate(all="ignore"):
        line = y0 + (y1 - y0) * (positions - x0) / (x1 - x0)
    return np.where((positions == x1) | (x0 == x1), y1, np.where(positions == x0, y0, line))
