"""Renders an explanation as a page: the curves, a map of layers against steps, and the documents."""

import math

from maxtext import pages
from maxtext.tools.compare import chart
from maxtext.tools.explain import outliers, report
from maxtext.tools.explain.diagnosis import Explanation
from maxtext.tools.explain.history import GRADIENT, LOSS, RATE, WEIGHTS
from maxtext.tools.inspect_data.batches import printable

STEPS_BEFORE = 48  # The charts begin this many steps before the spike.
LISTED_LAYERS = 20


def page(found: Explanation) -> str:
    """Returns the HTML. The charts hold only numbers, and the template escapes all text."""
    history, replayed = found.history, found.evidence.replayed
    first = min([history.onset or history.step, *(each.began for each in found.high_layers)]) - STEPS_BEFORE
    curves = {}
    for metric in (LOSS, GRADIENT, WEIGHTS, RATE):
        both = history.logged.get(metric, {}), {step: row[metric] for step, row in replayed.items() if metric in row}
        points = [
            [(step, x) for step, x in sorted(each.items()) if step >= first and math.isfinite(x)] for each in both
        ]
        curves[metric] = chart.shapes(points, history.step)
    maps = {}
    for metric in dict.fromkeys([*(each.metric for each in found.high_layers), *outliers.LAYER_FACTORS]):
        layers = {layer: curve for (name, layer), curve in found.layer_curves.items() if name == metric}
        cells = {(n, layer): _shade(x) for layer, curve in layers.items() for n, x in curve.items() if n >= first}
        if cells:
            maps[metric] = chart.heat_map(cells)
    return pages.render(
        "explain.html",
        f"Step {history.step} explained",
        report.heading(found),
        summary=report.summary(found),
        way_on=found.continuation and (report.way_on(found), found.continuation.command),
        pens={"logged": chart.pen(0), "replayed": chart.pen(1)},
        curves=curves,
        maps=maps,
        layers=report.layer_rows(found)[: LISTED_LAYERS + 1],
        documents=[[*map(printable, (*report.about(each), each.text))] for each in found.documents],
        width=chart.WIDTH,
        height=chart.HEIGHT,
    )


def _shade(point: outliers.Point) -> float:
    """Returns 0 for an ordinary value, and from 0.25 at its limit to 1 at eight times as far above the usual one."""
    if not point.is_high:
        return 0
    room = point.limit - point.usual
    if math.isnan(point.value) or not room > 0:
        return 1
    return min((1 + math.log2((point.value - point.usual) / room)) / 4, 1)
