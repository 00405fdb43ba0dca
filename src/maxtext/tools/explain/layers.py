"""Finds the layers whose metrics stood out, and since when."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from maxtext.metrics.report import Record
from maxtext.tools.compare.gaps import LAYERS
from maxtext.tools.explain import outliers
from maxtext.tools.explain.history import STEPS_BEFORE, History

Curves = dict[tuple[str, int], outliers.Curve]  # By metric and layer.


class HighLayer(NamedTuple):
    """A layer's metric that was high in a spike."""

    layer: int
    metric: str
    began: int
    usual: float
    peak: float
    peak_step: int

    @property
    def factor(self) -> float:
        return self.peak / self.usual if self.usual else math.inf


def curves(history: History, replayed: Mapping[int, Record]) -> Curves:
    """Returns each layer's metrics up to the step to explain: as they were logged, or else as they were replayed."""
    steps, found = range(history.step - STEPS_BEFORE, history.step + 1), {}
    for name in sorted({*history.logged}.union(*replayed.values())):
        if name.startswith(LAYERS) and (metric := name.split("/")[2]) in outliers.LAYER_FACTORS:
            values = {step: record[name] for step, record in replayed.items() if name in record}
            values = {step: value for step, value in (values | history.logged.get(name, {})).items() if step in steps}
            if values:
                found[metric, int(name.split("/")[1])] = outliers.of_layer(metric, values)
    return found


def high_in(spike: range, curves: Curves) -> list[HighLayer]:
    """Returns the metrics that were high in these steps: the earliest first, and of those the highest."""
    found = []
    for (metric, layer), curve in curves.items():
        if high := [step for step in spike if step in curve and curve[step].is_high]:
            began = outliers.onset(curve, high[0]) or high[0]
            peak, step = max((curve[step].value, step) for step in range(began, spike.stop) if step in curve)
            found.append(HighLayer(layer, metric, began, curve[began].usual, peak, step))
    return sorted(found, key=lambda each: (each.began, -each.factor))
