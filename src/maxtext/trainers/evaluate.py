"""Held-out evaluation."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import jax

from maxtext.data.batch import Batch
from maxtext.trainers.loss import Sums


def evaluate(step: Callable[[Batch], Sums], batches: Iterable[Batch]) -> dict[str, float]:
    """Adds up the sums of all batches, in float64. The device stays one batch ahead of the host."""
    totals: dict[str, float] = defaultdict(float)

    def add(sums: Sums) -> None:
        for name, value in jax.device_get(sums).items():
            totals[name] += float(value)

    previous: Sums = {}
    for batch in batches:
        current = step(batch)
        add(previous)
        previous = current
    add(previous)
    return totals
