"""Finds a host whose data keeps the others waiting, again and again."""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

# A host must lag in each of so many windows in a row. Sums over a window also show a reader that stalls in bursts.
WINDOWS, WINDOW_STEPS = 3, 20
# It lags if it is the slowest, and is behind the median of the others by this share of the time and this much a step.
MIN_SHARE, MIN_SECONDS = 0.05, 0.01


class Lag(NamedTuple):
    """How far one host was behind the others."""

    rank: int
    seconds: float  # In a step, on average.


class Stragglers:
    """Compares how long each host's data has kept the devices idle."""

    def __init__(self, hosts: Sequence[str]) -> None:
        """`hosts` has their names, in the order of their ranks."""
        self._hosts = hosts
        self._waits: list[Sequence[float]] = []
        self._seconds = 0.0
        self._lags: deque[Lag | None] = deque([None] * WINDOWS, WINDOWS)

    def add(self, waits: Sequence[float], step_seconds: float) -> None:
        """Takes the seconds for which each host held up a step."""
        self._waits.append(waits)
        self._seconds += step_seconds
        if len(self._waits) == WINDOW_STEPS:
            self._lags.append(self._lag_of_window())
            self._waits, self._seconds = [], 0.0

    def slowest(self) -> tuple[str, float] | None:
        """Returns the host that has lagged in all recent windows, if any, and the seconds that it adds to a step."""
        lags = [lag for lag in self._lags if lag]
        if len(lags) < WINDOWS or len({lag.rank for lag in lags}) > 1:
            return None
        return self._hosts[lags[0].rank], statistics.fmean(lag.seconds for lag in lags)

    def _lag_of_window(self) -> Lag | None:
        others = [statistics.fmean(waits) for waits in zip(*self._waits, strict=True)]
        rank = others.index(max(others))
        seconds = others.pop(rank) - statistics.median(others)
        return Lag(rank, seconds) if seconds > max(MIN_SECONDS, MIN_SHARE * self._seconds / WINDOW_STEPS) else None
