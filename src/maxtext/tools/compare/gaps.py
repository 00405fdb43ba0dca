"""Finds where two runs differ, metric by metric."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from maxtext.tools.compare.ranking import PETAFLOPS, TOKENS
from maxtext.tools.compare.runs import Metrics
from maxtext.tools.compare.series import Series, windows

COUNTERS = (TOKENS, PETAFLOPS)  # Other perf/ metrics are timings, which always differ.
LAYERS = "layers/"  # These metrics are too many to show, so they only serve to name the layer in which runs part.


@dataclass(frozen=True)
class Gap:
    """The relative difference between two runs in one metric."""

    metric: str
    steps: int  # The number of steps that both runs have.
    largest: float
    largest_at: int
    first_beyond: int | None  # The first step at which the gap is over the tolerance.

    @property
    def block(self) -> int | None:
        """The index of the layer that the metric belongs to, if any."""
        number = re.search(r"(?:block_|^layers/)(\d+)/", self.metric)
        return int(number[1]) if number else None


def relative_gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns |a - b| / max(|a|, |b|), which is infinite wherever a value is not finite."""
    with np.errstate(all="ignore"):
        gap = np.where(a == b, 0.0, np.abs(np.subtract(a, b)) / np.maximum(np.abs(a), np.abs(b)))
    return np.where(np.isfinite(a) & np.isfinite(b), gap, math.inf)


def is_comparable(name: str) -> bool:
    """Returns whether two runs of the same job should agree in this metric."""
    return name in COUNTERS or name.startswith(("learning/", "eval/", "data/", LAYERS))


def comparable(run: Metrics) -> set[str]:
    return set(filter(is_comparable, run))


def gaps(a: Metrics, b: Metrics, tolerance: float) -> list[Gap]:
    """Returns the gap of each shared metric, in the order in which they exceed the tolerance.

    Within a step, causes come before their effects.
    """
    found = [gap for name in comparable(a) & comparable(b) if (gap := _gap(name, a[name], b[name], tolerance))]
    return sorted(
        found, key=lambda gap: (math.inf if gap.first_beyond is None else gap.first_beyond, *_causal_order(gap))
    )


def _gap(metric: str, a: Series, b: Series, tolerance: float) -> Gap | None:
    """Returns the gap between two series, or None if they share no step."""
    count, largest, largest_at, first = 0, -1.0, 0, None
    for window in windows([a, b]):
        (steps, ours), (others, theirs) = a.between(*window), b.between(*window)
        if not np.array_equal(steps, others):
            steps, here, there = np.intersect1d(steps, others, assume_unique=True, return_indices=True)
            ours, theirs = ours[here], theirs[there]
        if not len(steps):
            continue
        count, gap = count + len(steps), relative_gap(ours, theirs)
        if gap.max() > largest:
            largest, largest_at = float(gap.max()), int(steps[gap.argmax()])
        if first is None and largest > tolerance:
            first = int(steps[(gap > tolerance).argmax()])
    return Gap(metric, count, largest, largest_at, first) if count else None


def _causal_order(gap: Gap) -> tuple[int, int, str]:
    """Returns a sort key: a step's inputs, its layers in order, its losses, its norms, then evaluations.

    The layers' gradients come from the last layer to the first, as in the backward pass, and then their updates.
    """
    if gap.metric.startswith(LAYERS) and gap.metric.endswith("_norm"):
        number = gap.block or 0
        return (4, -number, gap.metric) if gap.metric.endswith("/grad_norm") else (5, number, gap.metric)
    if (
        re.search("^data/(?!.*/loss$)|learning_rate|total_weights|total_tokens|masked_instance", gap.metric)
        and "eval" not in gap.metric
    ):
        stage = 0
    elif gap.block is not None:
        stage = 1
    elif gap.metric.startswith("eval/"):
        stage = 7
    elif gap.metric.endswith("_norm"):
        stage = 6
    elif gap.metric.endswith("/loss"):
        stage = 3
    else:
        stage = 2
    return stage, gap.block or 0, gap.metric


def shown(found: Sequence[Gap]) -> list[Gap]:
    """Returns the gaps to list and draw. A layer's metric is among them only if the runs part in it."""
    return [
        gap for gap in found if not gap.metric.startswith(LAYERS) or (gap is found[0] and gap.first_beyond is not None)
    ]


def verdict(found: list[Gap], tolerance: float) -> str:
    """Returns one sentence that says where the runs first differ, or that they agree."""
    first = found[0]
    if first.first_beyond is None:
        steps = max(gap.steps for gap in found)
        return f"The runs agree to {tolerance:g} on all {len(found)} shared metrics, over {steps} step(s)."
    block = "" if first.block is None else f", block {first.block}"
    return f"The runs part at step {first.first_beyond}{block}, in {first.metric}, by more than {tolerance:g}."


def coverage(names: Sequence[str], runs: Sequence[Metrics], found: list[Gap]) -> list[str]:
    """Returns sentences about the metrics and steps that only one of two runs has, and that were not compared."""
    lines = []
    for label, run, other in zip(names, runs, reversed(runs), strict=True):
        if alone := sorted(comparable(run) - {gap.metric for gap in found}):
            more = f" and {len(alone) - 8} more" if len(alone) > 8 else ""
            lines.append(f"Only in {label}, or at other steps: {', '.join(alone[:8])}{more}.")
        if metrics := [gap.metric for gap in found if run[gap.metric].extent.points > gap.steps]:
            count, first, last = _unmatched([(run[metric], other[metric]) for metric in metrics])
            lines.append(
                f"Only {label} has values at {count} step(s) from {first} to {last}, "
                f"for {len(metrics)} shared metric(s) such as {metrics[0]}."
            )
    return lines


def _unmatched(pairs: list[tuple[Series, Series]]) -> tuple[int, int, int]:
    """Returns the number of steps at which only the first of some pair has a value, and the first and last of them."""
    count, ends = 0, []
    for window in windows(series for pair in pairs for series in pair):
        alone = [np.setdiff1d(a.between(*window)[0], b.between(*window)[0], assume_unique=True) for a, b in pairs]
        if len(steps := np.unique(np.concatenate(alone))):
            count += len(steps)
            ends += [int(steps[0]), int(steps[-1])]
    return count, ends[0], ends[-1]


def why_inconclusive(a: Metrics, b: Metrics, found: list[Gap]) -> str | None:
    """Returns why agreement would prove little, or None. Logging only some steps is fine, but stopping early is not."""
    losses = [gap.metric for gap in found if "loss" in gap.metric]
    if not losses:
        return "they share no loss"
    for metric in losses:
        sparse, dense = sorted((a[metric].extent, b[metric].extent), key=lambda extent: extent.last)
        if dense.last - sparse.last >= (sparse.stride or sparse.first + 1):
            return f"one has {metric} up to step {dense.last}, and the other only to {sparse.last}"
    return None
