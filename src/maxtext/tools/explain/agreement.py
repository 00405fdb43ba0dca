"""Judges whether replayed steps came out as they were logged, with room for the rounding of other devices."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from maxtext.configs.schema import Config
from maxtext.metrics.report import Record
from maxtext.tools.compare.gaps import relative_gap
from maxtext.tools.compare.runs import Run
from maxtext.tools.explain.history import GRADIENT, LOSS, RATE, TARGETS, WEIGHTS

EXACT_STEPS = 8  # Once this many have agreed in every bit on the job's own mesh, any difference counts.
SUDDEN = 100  # Rounding errors grow by less than this factor in a step.


class Difference(NamedTuple):
    """The metric in which a replay first parts from the log."""

    step: int
    metric: str
    logged: float
    replayed: float
    after_exact: bool  # Whether it should have agreed in every bit, as the steps before it did.
    sudden: bool


class Agreement(NamedTuple):
    largest_gap: float  # In the loss and the norms, before any difference.
    difference: Difference | None


def tolerances(config: Config, on_cpu: bool) -> dict[str, float]:
    """Returns the relative gap that rounding can leave in each metric."""
    precise = config.dtype == "float32" and not config.quantization and (on_cpu or config.matmul_precision == "highest")
    gap = 1e-3 if precise else 1e-2
    return {TARGETS: 0, RATE: 1e-4, LOSS: gap, WEIGHTS: gap, GRADIENT: 10 * gap}


def compare(
    logged: Run, replayed: Mapping[int, Record], tolerance: Mapping[str, float], exact: Collection[int]
) -> Agreement:
    """Compares steps of one job. `exact` has those that it should have computed just as the replay did."""
    largest, exact_steps = 0.0, 0
    for step, record in replayed.items():
        if math.isnan(logged.get(LOSS, {}).get(step, 0)):  # The run found some value of this step not finite.
            if all(map(math.isfinite, record.values())):
                return Agreement(largest, Difference(step, LOSS, math.nan, record.get(LOSS, 0), False, True))
            continue
        names = [
            name for name in dict.fromkeys([*tolerance, *record]) if name in record and step in logged.get(name, ())
        ]
        gaps = {name: float(relative_gap(np.array(logged[name][step]), np.array(record[name]))) for name in names}
        strict = exact_steps >= EXACT_STEPS and step in exact
        beyond = [name for name in names if gaps[name] > (0 if strict else tolerance.get(name, math.inf))]
        if beyond:
            # The count of targets and the rate come first, as they are inputs of the step.
            name = beyond[0] if beyond[0] in (TARGETS, RATE) else max(beyond, key=gaps.__getitem__)
            sudden = gaps[name] > SUDDEN * largest
            return Agreement(largest, Difference(step, name, logged[name][step], record[name], strict, sudden))
        largest = max([largest, *(gaps[name] for name in names if name in tolerance)])
        exact_steps = 0 if largest or any(gaps.values()) else exact_steps + 1
    return Agreement(largest, None)
