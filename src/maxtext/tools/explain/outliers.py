"""Finds the steps at which a metric stands out from the steps before them."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from maxtext.trainers.pre_train import spikes

FEWEST_STEPS, MOST_STEPS = 4, 32  # A step is compared with this many ordinary ones before it.
LONGEST_PAUSE = 2  # A spike goes on through this many ordinary steps.
DEVIATIONS, MAD_TO_DEVIATION = 6, 1.4826
LEAST_LOSS_RISE = 0.1
# The least factor by which each of a layer's metrics must rise.
LAYER_FACTORS = {"weight_norm": 1.1, "activation_rms": 1.5, "update_norm": 2, "grad_norm": 2, "expert_load_max": 1.5}


class Point(NamedTuple):
    """A metric's value at one step, with what the steps before it lead one to expect."""

    value: float
    usual: float
    limit: float

    @property
    def is_high(self) -> bool:
        return not self.value <= self.limit  # A NaN is high too.


Curve = dict[int, Point]  # By step.


def of_loss(values: Mapping[int, float], step: int) -> Curve:
    """Returns each step's loss with its limit, which is found as rewind_on_spikes finds its own.

    A lasting rise becomes the usual level only if `step` stands out from that too. Otherwise it is one long spike.
    """

    def limit(recent: Sequence[float]) -> float:
        return spikes.threshold(recent, LEAST_LOSS_RISE, DEVIATIONS)

    curve = _judged(values, limit, MOST_STEPS)
    return curve if onset(curve, step) is not None else _judged(values, limit, len(values))


def of_layer(metric: str, values: Mapping[int, float]) -> Curve:
    """Returns each step's value of one of LAYER_FACTORS with its limit. A steady rise stays below that."""

    def limit(recent: Sequence[float]) -> float:
        usual = statistics.median(recent)
        deviation = MAD_TO_DEVIATION * statistics.median(abs(value - usual) for value in recent)
        return max(LAYER_FACTORS[metric] * usual, usual + DEVIATIONS * deviation)

    return _judged(values, limit, MOST_STEPS)


def onset(curve: Curve, step: int) -> int | None:
    """Returns the first step of the spike that `step` is in, or None if that step is ordinary."""
    if step not in curve or not curve[step].is_high:
        return None
    for earlier in sorted((each for each in curve if each < step and curve[each].is_high), reverse=True):
        if step - earlier > LONGEST_PAUSE + 1:
            break
        step = earlier
    return step


def _judged(values: Mapping[int, float], limit: Callable[[Sequence[float]], float], lasting: int) -> Curve:
    """Compares each value with the recent ordinary ones. `lasting` high values in a row count as such from then on.

    The first few values are high only if they are not finite.
    """
    curve, ordinary, high = {}, list[float](), list[float]()
    for step, value in sorted(values.items()):
        # A young run changes fast, so only the later half of it counts.
        recent = ordinary[-min(max(len(ordinary) // 2, 2 * FEWEST_STEPS), MOST_STEPS) :]
        usual = statistics.median(recent or [value])
        highest = limit(recent) if len(recent) >= FEWEST_STEPS else math.inf
        curve[step] = Point(value if math.isfinite(value) else math.nan, usual, highest)
        high = [*high, value] if curve[step].is_high else []
        if not high or len(high) == lasting:
            ordinary, high = [*ordinary, *filter(math.isfinite, high or [value])], []
    return curve
