"""Ranks runs at equal tokens, and lists the settings in which they differ."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maxtext.tools.compare.runs import Metrics, Run
from maxtext.tools.compare.series import Block, interpolated

TOKENS, PETAFLOPS = "perf/total_tokens", "perf/total_petaflops"
FLOPS_PER_PETAFLOP = 1e15
TRAINING = ("learning/ce_loss", "learning/loss")
SMOOTHED = 0.05  # One batch's loss is noisy, so it is averaged over this share of the steps before it.
NAMING_KEYS = ("run_name", "wandb_run_name", "base_output_directory", "metrics_file", "report_file")
RESOLVED_ON_RESUME = ("document_streams", "packing_window")  # A resume records the value that auto had.


class Ranking(NamedTuple):
    """A table of runs with their settings and losses, and a sentence that says which is ahead."""

    rows: list[list[str]]  # A heading, then one for each run, in the order given.
    summary: str
    metric: str | None = None

    @property
    def for_terminal(self) -> list[list[str]]:
        """The table for a terminal, which is transposed where that makes fewer columns."""
        return self.rows if len(self.rows) + 2 >= len(self.rows[0]) else [*map(list, zip(*self.rows, strict=True))]


def rank(
    names: Sequence[str], runs: Sequence[Metrics], settings: Sequence[Mapping[str, Any]], diverged: Collection[int] = ()
) -> Ranking:
    """Ranks the runs at the most tokens that all have reached.

    `settings` are empty for a run whose folder is not known. The runs at the indices `diverged` are not ranked.
    """
    names, keys = short_names(names), differing_keys([each for each in settings if each])
    rows = [["run", *keys]]
    rows += [
        [name, *(format_setting(own[key]) if key in own else "?" for key in keys)]
        for name, own in zip(names, settings, strict=True)
    ]
    included = [number for number in range(len(runs)) if number not in diverged]
    names, runs = [names[number] for number in included], [runs[number] for number in included]
    if not runs or not (metric := ranking_metric(runs)):
        return Ranking(rows, "The runs share no loss, so none is ranked.")
    unit = "tokens" if all(TOKENS in run for run in runs) else "steps"
    curves = [partial(_against, run, metric, TOKENS if unit == "tokens" else None) for run in runs]
    ends = [[float(xs[-1]) for xs, _ in each()][-1] for each in curves]
    common = min(ends)
    values = [_value_at(each, common, metric in TRAINING) for each in curves]
    finals = [_value_at(each, end, metric in TRAINING) for each, end in zip(curves, ends, strict=True)]
    columns = {unit: [f"{end:,.0f}" for end in ends], f"last {metric}": [_number(value) for value in finals]}
    if len(set(ends)) > 1:
        columns[f"at {common:,.0f} {unit}"] = [_number(value) for value in values]
    cells = dict(zip(included, zip(*columns.values(), strict=True), strict=True))
    rows[0] += columns
    for number, row in enumerate(rows[1:]):
        row += cells.get(number, ["diverged"] * len(columns))
    ranked = sorted((value, name) for value, name in zip(values, names, strict=True) if math.isfinite(value))
    if len(runs) == 1:
        return Ranking(rows, f"{names[0]} has {metric} {finals[0]:.4f} after {common:,.0f} {unit}.", metric)
    if len(ranked) < 2:
        return Ranking(rows, f"One run ends at {common:,.0f} {unit}, where no other has a value of {metric}.", metric)
    (best, leader), (second, follower) = ranked[:2]
    lead = f"is ahead, by {second - best:.2g} of {follower}" if second > best else f"is level with {follower}"
    return Ranking(rows, f"At {common:,.0f} {unit}, {leader} {lead}, with {metric} {best:.4f}.", metric)


def ranking_metric(runs: Sequence[Metrics]) -> str | None:
    """Returns a held-out loss that all runs have, or else their training loss."""
    shared = [name for name in runs[0] if all(name in run for run in runs)]
    named = [name for name in shared if name.startswith("eval/") and name.endswith(("/loss", "/CE loss"))]
    return next((name for name in ("eval/ce_loss", "eval/avg_loss", *named, *TRAINING) if name in shared), None)


def curve(run: Run, metric: str, axis: str | None) -> list[tuple[float, float]]:
    """Returns the points of `metric` against the metric `axis`, or against the number of steps done."""
    if axis is None:
        return [(step + 1, value) for step, value in sorted(run[metric].items())]
    steps, values = _block(sorted(run[metric].items()))
    return list(zip(interpolated([_block(sorted(run[axis].items()))], steps).tolist(), values.tolist(), strict=True))


def value_at(points: Sequence[tuple[float, float]], x: float, smoothed: bool) -> float:
    """Returns a curve's value at `x`, or NaN before its first point."""
    return _value_at(lambda: [_block(points)], x, smoothed)


def _block(points: Sequence[tuple[float, float]]) -> Block:
    xs, ys = np.array(points, np.float64).T
    return xs, ys


def _against(run: Metrics, metric: str, axis: str | None) -> Iterator[Block]:
    """Yields the same points as `curve`, a block at a time."""
    for steps, values in run[metric].blocks():
        yield (run[axis].at(steps) if axis else steps + 1), values


def _value_at(blocks: Callable[[], Iterable[Block]], x: float, smoothed: bool) -> float:
    """Returns a curve's interpolated value at `x`, or if `smoothed` its mean over the points just before."""
    points_up_to_x = sum(int((xs <= x).sum()) for xs, _ in blocks())
    if not points_up_to_x:
        return math.nan
    earliest, seen, total, count = points_up_to_x - max(int(points_up_to_x * SMOOTHED), 1), 0, 0.0, 0
    for xs, ys in blocks() if smoothed else ():
        indices = seen + np.arange(len(xs))
        recent = ys[(earliest <= indices) & (indices < points_up_to_x) & (xs >= x * (1 - SMOOTHED))].tolist()
        seen, total, count = seen + len(xs), total + sum(recent), count + len(recent)
    return total / count if count else float(interpolated(blocks(), np.array([x]))[0])


def differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the keys in which the runs differ, other than their names and paths."""
    shared = [key for key in (settings or [{}])[0] if key not in NAMING_KEYS and all(key in each for each in settings)]
    shared = [
        key
        for key in shared
        if key not in RESOLVED_ON_RESUME or all(each[key] not in (None, "auto") for each in settings)
    ]
    return [key for key in shared if any(each[key] != settings[0][key] for each in settings)]


def format_setting(value: Any) -> str:
    """Formats a setting's value as a user would type it."""
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, str):
        return value or '""'
    return "-" if value is None else json.dumps(value)


def short_names(names: Sequence[str]) -> list[str]:
    """Returns the runs' paths without the leading folders that all share."""
    names = [name.rstrip("/") for name in names]
    while all("/" in name for name in names) and len({name.partition("/")[0] for name in names}) == 1:
        names = [name.partition("/")[2] for name in names]
    return list(names)


def _number(value: float) -> str:
    return f"{value:.4f}" if math.isfinite(value) else "-"
