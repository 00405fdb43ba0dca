"""One HTML page of overlaid curves, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from html import escape

from maxtext.comparison.gaps import Gap
from maxtext.comparison.runs import Run

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 380, 190, 62, 20, 8
BUCKETS = 150  # A long run is drawn as the lowest and highest value in each of these, so no spike is lost.
STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2em; color: #1b1f24; background: #fff; overflow-wrap: anywhere }
h1 { font-size: 1.3em } main { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 1em }
figure { margin: 0; padding: .6em; border: 1px solid #d0d7de; border-radius: 6px } .parted { border-color: #c62828 }
figcaption { font-size: .85em } small { color: #57606a; font-size: 1em } text { font-size: 11px; fill: #57606a }
.a { color: #1565c0 } .b { color: #d45d00 } svg .a, svg .b { fill: none; stroke: currentColor; stroke-width: 1.8 }
polyline.b { stroke-dasharray: 5 4 } .axis { fill: none; stroke: #d0d7de } .first { stroke: #c62828 }
"""


def page(names: Sequence[str], runs: Sequence[Run], found: Sequence[Gap], verdict: str, notes: Sequence[str]) -> str:
    a, b = map(escape, names)
    small_print = "".join(f"<p><small>{escape(note)}</small></p>" for note in notes)
    figures = "".join(_figure(gap, runs) for gap in found)
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>Two runs compared</title><style>{STYLE}</style>\n<h1>{escape(verdict)}</h1>\n"
        f'<p><b class="a">A, solid</b>: {a}<br><b class="b">B, dashed</b>: {b}<br>'
        "Steps count from 0. A red line marks the first step at which a metric parts.</p>\n"
        f"{small_print}<main>\n{figures}</main></html>\n"
    )


def _figure(gap: Gap, runs: Sequence[Run]) -> str:
    curves = [_thinned(run[gap.metric]) for run in runs]
    steps, values = zip(*([point for curve in curves for point in curve] or [(0, 0.0)]), strict=True)
    first, last, low, high = min(steps), max(steps), min(values), max(values)

    def x(step: int) -> float:
        return LEFT + (WIDTH - LEFT - MARGIN) * (min((step - first) / (last - first), 1) if last > first else 0.5)

    def y(value: float) -> float:
        return MARGIN + (HEIGHT - BOTTOM - 2 * MARGIN) * ((high - value) / (high - low) if high > low else 0.5)

    base = HEIGHT - BOTTOM
    shapes = [f'<path class="axis" d="M{LEFT} 0V{base}H{WIDTH}"/>']
    shapes += [f'<text x="{LEFT - 4}" y="{y(v) + 4:.0f}" text-anchor="end">{v:.4g}</text>' for v in sorted({low, high})]
    shapes += [f'<text x="{x(s):.0f}" y="{HEIGHT - 5}" text-anchor="end">{s}</text>' for s in sorted({first, last})]
    if gap.first_beyond is not None:
        shapes.append(f'<path class="first" d="M{x(gap.first_beyond):.1f} 0V{base}"/>')
    for style, radius, curve in zip("ab", (3, 6), curves, strict=True):
        points = " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in curve)
        shapes.append(f'<polyline class="{style}" points="{points}"/>')
        if len(curve) == 1:
            shapes.append(f'<circle class="{style}" cx="{x(curve[0][0]):.1f}" cy="{y(curve[0][1]):.1f}" r="{radius}"/>')
    parts = "" if gap.first_beyond is None else f", parts at step {gap.first_beyond}"
    return (
        f'<figure class="{"parted" if parts else "same"}"><figcaption><b>{escape(gap.metric)}</b><br>'
        f"<small>largest gap {gap.largest:.1e}{parts}</small></figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(gap.metric)}">'
        f"{''.join(shapes)}</svg></figure>\n"
    )


def _thinned(values: dict[int, float]) -> list[tuple[int, float]]:
    points = sorted((step, value) for step, value in values.items() if math.isfinite(value))
    size = max(math.ceil(len(points) / BUCKETS), 1)
    buckets = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({pick(bucket, key=lambda point: point[1]) for bucket in buckets for pick in (min, max)})
