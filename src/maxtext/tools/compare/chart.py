"""Draws curves and heat maps as the shapes of an SVG chart.

This does not use matplotlib, because a page has three charts for each metric, and a model with experts logs several
metrics for each layer. Its SVG backend takes about 80 ms and 16 kB for a chart that takes 1 ms and 4 kB here.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 380, 190, 62, 20, 8
BASE = HEIGHT - BOTTOM
BUCKETS = 150  # A long run is drawn as the lowest and highest value in each of these, so no spike is lost.
COLOURS = ("#1565c0", "#d45d00", "#2e7d32", "#6a1b9a", "#c62828", "#00838f", "#827717", "#455a64")
DASHES = ("none", "5 4", "1.5 3")
RED = "#c62828"
MOST_TICKS = 6
DIGIT_WIDTH = 7  # At the labels' size, in the widest of the usual fonts.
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
    xs += () if mark is None else (mark,)
    logarithmic = 0 < 2 * min(ys) < max(ys)  # A loss spends most of its range on its first steps.
    y = _scale(min(ys), max(ys), BASE - MARGIN, MARGIN, logarithmic)
    heights = _logarithmic_ticks(min(ys), max(ys)) if logarithmic else _ticks(min(ys), max(ys))
    labels = _labels(heights)
    left = max([LEFT, *(DIGIT_WIDTH * len(label) + 4 for label in labels.values())])
    x = _scale(min(xs), max(xs), left, WIDTH - MARGIN, False)
    drawn = [f'<path d="M{left} {y(value):.0f}H{WIDTH}" stroke="#eaeef2"/>' for value in heights]
    drawn.append(_axes(x, min(xs), max(xs), {y(value): label for value, label in labels.items()}, left))
    drawn.append('<g stroke-width="1.8">')
    if mark is not None:
        drawn.append(f'<path d="M{x(mark):.1f} 0V{BASE}" stroke="{RED}" stroke-width="1"/>')
    for number, curve in enumerate(curves):
        points = " ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in curve)
        drawn.append(f'<polyline {pen(number)} points="{points}"/>')
        if len(curve) == 1:
            drawn.append(
                f'<circle {pen(number)} cx="{x(curve[0][0]):.1f}" cy="{y(curve[0][1]):.1f}" r="{3 + number % 3}"/>'
            )
    return "".join(drawn) + "</g>"


def heat_map(cells: Mapping[tuple[int, int], float]) -> str:
    """Returns a grid for a view box of WIDTH by HEIGHT. `cells` maps an x and a y to a shade from 0 to 1."""
    xs, ys = zip(*cells, strict=True)
    x = _scale(min(xs) - 0.5, max(xs) + 0.5, LEFT, WIDTH - MARGIN, False)
    y = _scale(min(ys) - 0.5, max(ys) + 0.5, BASE, MARGIN, False)

    def box(left: int, right: int, low: int, high: int) -> str:
        return (
            f'd="M{x(left - 0.5):.1f} {y(low - 0.5):.1f}H{x(right + 0.5):.1f}V{y(high + 0.5):.1f}H{x(left - 0.5):.1f}z"'
        )

    drawn = [f'<path {box(min(xs), max(xs), min(ys), max(ys))} fill="#f6f8fa"/>']
    drawn.append(f'<g fill="{RED}" shape-rendering="crispEdges">')
    drawn += [f'<path {box(a, a, b, b)} opacity="{shade:.2f}"/>' for (a, b), shade in cells.items() if shade >= 0.05]
    rows = {y(row): f"{row:.0f}" for row in _ticks(min(ys), max(ys), least=1)}
    return "".join(drawn) + "</g>" + _axes(x, min(xs), max(xs), rows, LEFT)


def _axes(x: Callable[[float], float], low: float, high: float, heights: Mapping[float, str], left: int) -> str:
    """Returns both axes. x counts from `low` to `high`. The y axis stands at `left`, with the labels `heights`."""
    drawn = [f'<path d="M{left} 0V{BASE}H{WIDTH}" fill="none" stroke="#d0d7de"/><g font-size="11" fill="#57606a">']
    drawn += [f'<text x="{left - 4}" y="{y + 4:.0f}" text-anchor="end">{label}</text>' for y, label in heights.items()]
    for value, label in _amounts(_ticks(low, high, least=1)).items():
        anchor = "end" if x(value) + DIGIT_WIDTH * len(label) / 2 > WIDTH else "middle"
        drawn.append(f'<path d="M{x(value):.0f} {BASE}v4" stroke="#d0d7de"/>')
        drawn.append(f'<text x="{x(value):.0f}" y="{HEIGHT - 4}" text-anchor="{anchor}">{label}</text>')
    return "".join(drawn) + "</g>"


def _scale(low: float, high: float, start: float, end: float, logarithmic: bool) -> Callable[[float], float]:
    """Returns the function that maps values from `low` to `high` onto coordinates from `start` to `end`."""
    unit: Callable[[float], float] = math.log if logarithmic else float

    def coordinate(value: float) -> float:
        if high == low:
            return (start + end) / 2
        share = (unit(value) - unit(low)) / (unit(high) - unit(low))
        return start + (end - start) * min(share, 1)

    return coordinate


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Returns the multiples from `low` to `high` of 1, 2 or 5 times a power of ten, at `least` that far apart."""
    gap = max(high / MOST_TICKS - low / MOST_TICKS, least)
    if (gap <= 1e-7 * abs(high) and not least) or low == high or gap < 1e-300:  # Labels could not tell them apart.
        return [low]
    power = 10.0 ** math.floor(math.log10(gap))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= gap)
    return [number * step for number in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def _logarithmic_ticks(low: float, high: float) -> list[float]:
    """Returns round values from `low` to `high`: 1, 2 and 5 times the powers of ten, or fewer where those crowd."""
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    for factors in ((1, 2, 5), (1, 3), (1,)):
        found = [x for power in powers for factor in factors if low <= (x := float(f"{factor}e{power}")) <= high]
        if len(found) <= MOST_TICKS:
            return found if len(found) >= 3 or high > 10 * low else _ticks(low, high)
    return found[:: math.ceil(len(found) / MOST_TICKS)]


def _labels(values: Sequence[float]) -> dict[float, str]:
    """Formats the values of an axis with as many digits as tell them apart."""
    digits = next(n for n in range(4, 18) if len({f"{value:.{n}g}" for value in values}) == len(values))
    # 4.896e+04 becomes 4.896e4.
    return {value: re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}") for value in values}


def _amounts(values: Sequence[float]) -> dict[float, str]:
    """Formats the counts of an axis, such as 500k or 1.2B, or in full if they are too close together for that."""
    if max(values, default=0) >= 1e15:
        return _labels(values)
    short = {}
    for value in values:
        power = int(math.log10(value)) // 3 if value >= 1e3 and max(values) >= 1e4 else 0
        short[value] = f"{value / 1000**power:.4g}{' kMBT'[power]}".strip()
    exact = all(float(f"{value:.4g}") == round(value) for value in values)
    return short if exact else {value: f"{value:.0f}" for value in values[:: 1 if max(values) < 1e7 else 3]}


def _thinned(curve: Curve) -> list[tuple[float, float]]:
    """Returns the lowest and the highest finite point in each of at most BUCKETS stretches of a curve."""
    points = [point for point in curve if math.isfinite(point[1])]
    size = max(math.ceil(len(points) / BUCKETS), 1)
    buckets = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({pick(bucket, key=lambda point: point[1]) for bucket in buckets for pick in (min, max)})
