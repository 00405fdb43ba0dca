"""Where two runs differ."""

import itertools
import math
import re
from dataclasses import dataclass

from maxtext.comparison.runs import Run

COUNTERS = ("perf/total_tokens", "perf/total_petaflops")  # Other perf/ metrics are timings, which always differ.


@dataclass(frozen=True)
class Gap:
    metric: str
    steps: int  # Those that both runs have.
    largest: float
    largest_at: int
    first_beyond: int | None  # The first step at which the gap is over the tolerance.

    @property
    def block(self) -> int | None:
        number = re.search(r"block_(\d+)/", self.metric)
        return int(number[1]) if number else None


def relative_gap(a: float, b: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return math.inf
    return abs(a - b) / max(abs(a), abs(b)) if a != b else 0.0


def comparable(run: Run) -> set[str]:
    return {name for name in run if name in COUNTERS or name.startswith(("learning/", "eval/", "data/"))}


def gaps(a: Run, b: Run, tolerance: float) -> list[Gap]:
    """Those that part come first, earliest first. Within a step, causes come before their effects."""
    found = []
    for metric in comparable(a) & comparable(b):
        by_step = {step: relative_gap(x, b[metric][step]) for step, x in sorted(a[metric].items()) if step in b[metric]}
        if by_step:
            worst = max(by_step, key=by_step.__getitem__)
            first = next((step for step, gap in by_step.items() if gap > tolerance), None)
            found.append(Gap(metric, len(by_step), by_step[worst], worst, first))
    return sorted(found, key=lambda gap: (math.inf if gap.first_beyond is None else gap.first_beyond, *_causal(gap)))


def _causal(gap: Gap) -> tuple[int, int, str]:
    """The inputs of a step, its blocks in order, its losses, then what follows from its gradient."""
    if (
        re.search("^data/|learning_rate|total_weights|total_tokens|masked_instance", gap.metric)
        and "eval" not in gap.metric
    ):
        stage = 0
    elif gap.block is not None:
        stage = 1
    else:
        stage = 4 if gap.metric.startswith("eval/") else 3 if re.search("_norm$|/loss$", gap.metric) else 2
    return stage, gap.block or 0, gap.metric


def verdict(found: list[Gap], tolerance: float) -> str:
    first = found[0]
    if first.first_beyond is None:
        steps = max(gap.steps for gap in found)
        return f"The runs agree to {tolerance:g} on all {len(found)} shared metrics, over {steps} step(s)."
    block = "" if first.block is None else f", block {first.block}"
    return f"The runs part at step {first.first_beyond}{block}, in {first.metric}, by more than {tolerance:g}."


def coverage(a: Run, b: Run, found: list[Gap]) -> list[str]:
    """What was not compared."""
    lines = []
    for label, run, other in (("A", a, b), ("B", b, a)):
        if alone := sorted(comparable(run) - {gap.metric for gap in found}):
            more = f" and {len(alone) - 8} more" if len(alone) > 8 else ""
            lines.append(f"Only in {label}, or at other steps: {', '.join(alone[:8])}{more}.")
        extra = {gap.metric: run[gap.metric].keys() - other[gap.metric].keys() for gap in found}
        if steps := set().union(*extra.values()):
            metrics = [metric for metric in extra if extra[metric]]
            lines.append(
                f"Only {label} has values at {len(steps)} step(s) from {min(steps)} to {max(steps)}, "
                f"for {len(metrics)} shared metric(s) such as {metrics[0]}."
            )
    return lines


def weakness(a: Run, b: Run, found: list[Gap]) -> str | None:
    """Why agreement would prove little. Logging only some steps is fine, but stopping early is not."""
    losses = [gap.metric for gap in found if "loss" in gap.metric]
    if not losses:
        return "they share no loss"
    for metric in losses:
        sparse, dense = sorted((sorted(a[metric]), sorted(b[metric])), key=lambda steps: steps[-1])
        stride = max((later - earlier for earlier, later in itertools.pairwise(sparse)), default=sparse[0] + 1)
        if dense[-1] - sparse[-1] >= stride:
            return f"one has {metric} up to step {dense[-1]}, and the other only to {sparse[-1]}"
    return None
