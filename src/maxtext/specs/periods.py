"""Finds the repeats in a model's pattern of layers, so that a scan compiles each period once."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

LONGEST_PERIOD = 64


class Run(NamedTuple):
    """Consecutive layers: `repeats` times the same `period` of them."""

    start: int
    period: int = 1
    repeats: int = 1

    @property
    def end(self) -> int:
        return self.start + self.period * self.repeats


def runs(layers: Sequence[Hashable]) -> list[Run]:
    """Splits the layers into the runs that leave the least to compile. A run costs as much as one more layer."""
    numbering = {layer: number for number, layer in enumerate(dict.fromkeys(layers))}
    kinds, count = [numbering[layer] for layer in layers], len(layers)
    cost, first = [0] * (count + 1), {}  # The least cost, and its first run, from each layer on.
    alike = [0] * (LONGEST_PERIOD + 1)  # For each period, how many layers from here on equal the one a period later.
    for start in reversed(range(count)):
        choices = [Run(start)]
        for period in range(1, min(LONGEST_PERIOD, count - 1 - start) + 1):
            alike[period] = alike[period] + 1 if kinds[start] == kinds[start + period] else 0
            if alike[period] >= period:
                choices.append(Run(start, period, 1 + alike[period] // period))
        first[start] = min(choices, key=lambda run: (run.period + cost[run.end], -run.end))
        cost[start] = 1 + first[start].period + cost[first[start].end]
    found: list[Run] = []
    while (start := found[-1].end if found else 0) < count:
        found.append(first[start])
    return found
