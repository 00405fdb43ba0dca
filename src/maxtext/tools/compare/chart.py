"""Draws curves as the shapes of an SVG chart.

This does not use matplotlib, because a page has three charts for each metric, and a model with experts logs several
metrics for each layer. Its SVG backend takes about 80 ms and 16 kB for a chart that takes 1 ms and 4 kB here.
"""

import math
import re
from collections.abc import Callable, Sequence

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 380, 190, 62, 20, 8
BUCKETS = 150  # A long run is drawn as the lowest and highest value in each of these, so no spike is lost.
COLOURS = ("#1565c0", "#d45d00", "#2e7d32", "#6a1b9a", "#c62828", "#00838f", "#827717", "#455a64")
DASHES = ("none", "5 4", "1.5 3")
Curve = Sequence[tuple[float, float]]


def pen(number: int) -> str:
    """Returns the SVG attributes of a curve.

    Neighbours differ in their dashes too, so both show where they coincide.
    """
    return f'fill="none" stroke="{COLOURS[number % len(COLOURS)]}" stroke-dasharray="{DASHES[number % len(DASHES)]}"'


def shapes(curves: Sequence[Curve], mark: float | None = None) -> str:
    """Returns the axes and the curves for a view box of WIDTH by HEIGHT. A red line stands at `mark`."""
    curves = [_thinned(curve) for curve in curves]
    xs, ys = zip(*([point for curve in curves for point in curve] or [(0, 0.0)]), strict=True)
    base = HEIGHT - BOTTOM
    logarithmic = 0 < 2 * min(ys) < max(ys)  # A loss spends most of its range on its first steps.
    x = _scale(min(xs), max(xs), LEFT, WIDTH - MARGIN, False)
    y = _scale(min(ys), max(ys), base - MARGIN, MARGIN, logarithmic)
    drawn = [f'<path d="M{LEFT} 0V{base}H{WIDTH}" fill="none" stroke="#d0d7de"/><g font-size="11" fill="#57606a">']
    for value in _ticks(min(ys), max(ys), 4, logarithmic):
        drawn.append(f'<path d="M{LEFT} {y(value):.0f}H{WIDTH}" stroke="#eaeef2"/>')
        label = re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.4g}")  # 4.896e+04 would not fit in the margin.
        drawn.append(f'<text x="{LEFT - 4}" y="{y(value) + 4:.0f}" text-anchor="end">{label}</text>')
    for value, anchor in zip(_ticks(min(xs), max(xs), 3, False), ("start", "middle", "end"), strict=False):
        drawn.append(f'<text x="{x(value):.0f}" y="{HEIGHT - 5}" text-anchor="{anchor}">{_amount(value)}</text>')
    drawn.append('</g><g stroke-width="1.8">')
    if mark is not None:
        drawn.append(f'<path d="M{x(mark):.1f} 0V{base}" stroke="#c62828" stroke-width="1"/>')
    for number, curve in enumerate(curves):
        points = " ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in curve)
        drawn.append(f'<polyline {pen(number)} points="{points}"/>')
        if len(curve) == 1:
            drawn.append(
                f'<circle {pen(number)} cx="{x(curve[0][0]):.1f}" cy="{y(curve[0][1]):.1f}" r="{3 + number % 3}"/>'
            )
    return "".join(drawn) + "</g>"


def _scale(low: float, high: float, start: float, end: float, logarithmic: bool) -> Callable[[float], float]:
    """Returns the function that maps values from `low` to `high` onto coordinates from `start` to `end`."""

    def coordinate(value: float) -> float:
        if high == low:
            return (start + end) / 2
        share = math.log(value / low) / math.log(high / low) if logarithmic else (value - low) / (high - low)
        return start + (end - start) * min(share, 1)

    return coordinate


def _ticks(low: float, high: float, count: int, logarithmic: bool) -> list[float]:
    shares = [number / (count - 1) for number in range(count)]
    return sorted({low * (high / low) ** share if logarithmic else low + (high - low) * share for share in shares})


def _amount(value: float) -> str:
    """Formats a count for an axis, such as 500k or 1.2B."""
    if (rounded := float(f"{value:.3g}")) >= 1e15:
        return f"{value:.2e}".replace("e+", "e")
    power = int(math.log10(rounded)) // 3 if value >= 1e4 else 0
    return f"{rounded / 1000**power:g}{' kMBT'[power]}" if power else f"{value:.0f}"


def _thinned(curve: Curve) -> list[tuple[float, float]]:
    """Returns the lowest and the highest finite point in each of at most BUCKETS stretches of a curve."""
    points = [point for point in curve if math.isfinite(point[1])]
    size = max(math.ceil(len(points) / BUCKETS), 1)
    buckets = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({pick(bucket, key=lambda point: point[1]) for bucket in buckets for pick in (min, max)})
