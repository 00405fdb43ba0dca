"""Renders the runs' curves, overlaid, as a page that needs no script."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxtext import pages
from maxtext.tools.compare.chart import BUCKETS, HEIGHT, WIDTH, Curve, pen, shapes
from maxtext.tools.compare.gaps import LAYERS, Gap, comparable
from maxtext.tools.compare.ranking import FLOPS_PER_PETAFLOP, PETAFLOPS, TOKENS, TRAINING, Ranking
from maxtext.tools.compare.runs import Metrics
from maxtext.tools.compare.series import Block, Series

AXES = {"step": None, "tokens": TOKENS, "FLOPs": PETAFLOPS}
LEADING = (*TRAINING, "learning/current_learning_rate", "learning/raw_grad_norm")


class Figure(NamedTuple):
    """One metric's charts."""

    metric: str
    gap: Gap | None
    charts: dict[str, str]  # The SVG shapes for each x axis. They hold only numbers, and none of a user's text.


def page(
    names: Sequence[str],
    runs: Sequence[Metrics],
    found: Sequence[Gap],
    verdict: str,
    notes: Sequence[str],
    table: Ranking,
) -> str:
    """Returns the HTML. The losses come first, then the metrics of the gaps `found` in their order, or else all."""
    axes = [axis for axis, counter in AXES.items() if all(counter is None or counter in run for run in runs if run)]
    if found:
        losses = [table.metric, *TRAINING]
        ordered = sorted(found, key=lambda gap: [*losses, gap.metric].index(gap.metric))
        figures = [_figure(gap.metric, gap, runs, axes) for gap in ordered]
        notes = ["Steps count from 0. A red line marks the first step at which a metric parts.", *notes]
    else:
        leading = [table.metric, *LEADING]
        metrics = sorted(
            {name for run in runs for name in comparable(run) if not name.startswith(LAYERS)} - {TOKENS, PETAFLOPS},
            key=lambda name: ([*leading, name].index(name), not name.startswith("eval/"), name),
        )
        figures = [_figure(metric, None, runs, axes) for metric in metrics]
    return pages.render(
        "compare.html",
        "Runs compared",
        verdict,
        table=table,
        names=names,
        pens=[pen(index) for index in range(len(names))],
        notes=notes,
        axes=axes,
        figures=figures,
        width=WIDTH,
        height=HEIGHT,
    )


def _figure(metric: str, gap: Gap | None, runs: Sequence[Metrics], axes: Sequence[str]) -> Figure:
    points = [_extremes(run[metric]) if metric in run else None for run in runs]
    charts = {}
    for axis in axes:
        curves = [_curve(run, block, axis) for run, block in zip(runs, points, strict=True)]
        charts[axis] = shapes(curves, gap.first_beyond if gap and axis == "step" else None)
    return Figure(metric, gap, charts)


def _curve(run: Metrics, points: Block | None, axis: str) -> Curve:
    """Returns the points with their steps converted to the unit of `axis`."""
    if points is None or not len(points[0]):
        return []
    xs, values = points
    if counter := AXES[axis]:
        xs = run[counter].at(xs)
    if axis == "FLOPs":
        xs = xs * FLOPS_PER_PETAFLOP
    return list(zip(xs.tolist(), values.tolist(), strict=True))


def _extremes(series: Series) -> Block:
    """Returns the lowest and the highest finite value in each of at most BUCKETS stretches of equally many points."""
    size, seen = -(-series.extent.points // BUCKETS), 0
    found: dict[int, list[tuple[float, int]]] = {}
    for steps, values in series.blocks():
        for bucket in range(seen // size, (seen + len(steps) - 1) // size + 1):
            indices = np.arange(max(bucket * size - seen, 0), min((bucket + 1) * size - seen, len(steps)))
            indices = indices[np.isfinite(values[indices])]
            if len(indices):
                ends = indices[[values[indices].argmin(), values[indices].argmax()]]
                points = [*found.get(bucket, ()), *zip(values[ends].tolist(), steps[ends].tolist(), strict=True)]
                found[bucket] = [min(points), max(points)]
        seen += len(steps)
    kept = dict(sorted((step, value) for points in found.values() for value, step in points))
    return np.array([*kept], np.int64), np.array([*kept.values()])
