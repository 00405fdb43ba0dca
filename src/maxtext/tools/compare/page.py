"""One HTML page of overlaid curves, with no script and nothing to fetch."""

from collections.abc import Sequence
from html import escape

import numpy as np

from maxtext.tools.compare.chart import BUCKETS, HEIGHT, WIDTH, Curve, pen, shapes
from maxtext.tools.compare.gaps import Gap, comparable
from maxtext.tools.compare.runs import Metrics
from maxtext.tools.compare.series import Block, Series
from maxtext.tools.compare.standing import PETAFLOPS, TOKENS, TRAINING, Standing

AXES = {"step": None, "tokens": TOKENS, "FLOPs": PETAFLOPS}
LEADING = (*TRAINING, "learning/current_learning_rate", "learning/raw_grad_norm")
STYLE = """
body { font: 15px system-ui, sans-serif; margin: 1em min(2em, 4vw); color: #1b1f24; background: #fff }
body { overflow-wrap: anywhere } main { margin-top: 1em } h1 { font-size: 1.3em }
label { margin-right: 1em } .scroll { overflow-x: auto; margin-bottom: 1em }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: 1em }
table { border-collapse: collapse } td, th { padding: .2em 1.2em .2em 0; text-align: left; white-space: nowrap }
figure { margin: 0; padding: .6em; border: 1px solid #d0d7de; border-radius: 6px } .parted { border-color: #c62828 }
figcaption { font-size: .85em } small { color: #57606a; font-size: 1em } figure svg { display: none }
""" + "".join(f"#{axis}:checked ~ main .{axis} {{ display: block }}\n" for axis in AXES)


def page(
    names: Sequence[str],
    runs: Sequence[Metrics],
    found: Sequence[Gap],
    verdict: str,
    notes: Sequence[str],
    table: Standing | None = None,
) -> str:
    """With the gaps between two runs, it has their metrics, in that order. Otherwise it has all, the losses first."""
    axes = [axis for axis, counter in AXES.items() if all(counter is None or counter in run for run in runs if run)]
    heading, *rows = table.rows if table else [["run"], *([name] for name in names)]
    gaps = {gap.metric: gap for gap in found}
    leading = [table.metric if table else None, *LEADING]
    metrics = [*gaps] or sorted(
        set().union(*map(comparable, runs)) - {TOKENS, PETAFLOPS},
        key=lambda name: ([*leading, name].index(name), not name.startswith("eval/"), name),
    )
    lines = [f"<tr><th>{_cells(heading, 'th')}"]
    for number, row in enumerate(rows):
        key = f'<svg width="28" height="8"><path d="M0 4H28" stroke-width="2.5" {pen(number)}/></svg>'
        lines.append(f'<tr title="{escape(names[number])}"><td>{key}{_cells(row, "td")}')
    if found:
        notes = ["Steps count from 0. A red line marks the first step at which a metric parts.", *notes]
    small_print = "".join(f"<p><small>{escape(note)}</small></p>" for note in notes)
    choices = "".join(
        f'<input type="radio" name="axis" id="{axis}"{" checked" * (axis == "step")}><label for="{axis}">{axis}</label>'
        for axis in axes
    )
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>Runs compared</title><style>{STYLE}</style>\n<h1>{escape(verdict)}</h1>\n"
        + (f"<p>{escape(table.summary)}</p>" if table and table.summary != verdict else "")
        + f'<div class="scroll"><table>{"".join(lines)}</table></div>\n{small_print}Against {choices}\n'
        f"<main>\n{''.join(_figure(metric, gaps.get(metric), runs, axes) for metric in metrics)}</main></html>\n"
    )


def _cells(cells: Sequence[str], tag: str) -> str:
    return "".join(f"<{tag}>{escape(cell)}" for cell in cells)


def _extremes(series: Series) -> Block:
    """The lowest and the highest finite value in each of at most BUCKETS stretches of equally many points."""
    size, seen = -(-series.extent.points // BUCKETS), 0
    found: dict[int, list[tuple[float, int]]] = {}
    for steps, values in series.blocks():
        for bucket in range(seen // size, (seen + len(steps) - 1) // size + 1):
            places = np.arange(max(bucket * size - seen, 0), min((bucket + 1) * size - seen, len(steps)))
            if len(places := places[np.isfinite(values[places])]):
                ends = places[[values[places].argmin(), values[places].argmax()]]
                points = [*found.get(bucket, ()), *zip(values[ends].tolist(), steps[ends].tolist(), strict=True)]
                found[bucket] = [min(points), max(points)]
        seen += len(steps)
    kept = dict(sorted((step, value) for points in found.values() for value, step in points))
    return np.array([*kept], np.int64), np.array([*kept.values()])


def _figure(metric: str, gap: Gap | None, runs: Sequence[Metrics], axes: Sequence[str]) -> str:
    def against(run: Metrics, points: Block | None, axis: str) -> Curve:
        if points is None or not len(points[0]):
            return []
        steps, values = points
        xs = run[counter].at(steps) * (1e15 if axis == "FLOPs" else 1) if (counter := AXES[axis]) else steps
        return list(zip(xs.tolist(), values.tolist(), strict=True))

    drawn = [(run, _extremes(run[metric]) if metric in run else None) for run in runs]
    first = gap.first_beyond if gap else None
    pictures = "".join(
        f'<svg class="{axis}" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(metric)} against {axis}">'
        f"{shapes([against(*each, axis) for each in drawn], first if axis == 'step' else None)}</svg>"
        for axis in axes
    )
    parts = "" if first is None else f", parts at step {first}"
    caption = f"<b>{escape(metric)}</b>" + (f"<br><small>largest gap {gap.largest:.1e}{parts}</small>" if gap else "")
    return f'<figure class="{"parted" if parts else "same"}"><figcaption>{caption}</figcaption>{pictures}</figure>\n'
