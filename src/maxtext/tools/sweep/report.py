"""Formats a sweep's results as text, as JSON and as a page."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from maxtext import pages
from maxtext.metrics.tables import aligned
from maxtext.tools.compare.ranking import FLOPS_PER_PETAFLOP, PETAFLOPS, TOKENS
from maxtext.tools.sweep.results import SEEDS, RunResult, all_equal, cost, grouped, grouped_over_seeds, settings_without


def as_json(results: Sequence[RunResult], metric: str | None, warnings: Sequence[str]) -> dict[str, Any]:
    """Returns the runs, the warnings and the scaling law, for report_file."""
    runs = [
        {
            "settings": result.point.settings,
            "value": result.value,
            "status": result.status,
            "message": result.message,
            "run": str(result.point.config.run_directory),
            "parameters": result.parameters,
            "tokens": result.total(TOKENS),
            "flops": _flops(result) or None,
        }
        for result in results
    ]
    scaling = _scaling(results, metric) if metric and "loss" in metric else None
    return {"metric": metric, "runs": runs, "warnings": list(warnings), "scaling": scaling}


def text(results: Sequence[RunResult], metric: str | None, scaling: dict[str, Any] | None) -> str:
    """Returns the ranking and its conclusions, for a terminal."""
    lines = aligned(_ranking(results, metric))
    if conclusions := _conclusions(results, metric, scaling):
        lines += ["", *conclusions]
    return "\n".join(lines)


def page(
    results: Sequence[RunResult], metric: str | None, scaling: dict[str, Any] | None, warnings: Sequence[str]
) -> str:
    """Returns the ranking, its conclusions and the warnings, as HTML."""
    columns, *rows = _ranking(results, metric)
    heading = f"A sweep over {', '.join(results[0].point.typed)}"
    conclusions = _conclusions(results, metric, scaling)
    return pages.render(
        "sweep.html", "sweep", heading, columns=columns, rows=rows, conclusions=conclusions, warnings=warnings
    )


def _ranking(results: Sequence[RunResult], metric: str | None) -> list[list[str]]:
    """Returns a heading, and then each run's settings with its value or status."""
    rows = [[*results[0].point.typed, metric or "result"]]
    for result in results:
        rows.append([*result.point.typed.values(), result.status if result.value is None else f"{result.value:.4f}"])
    return rows


def _conclusions(results: Sequence[RunResult], metric: str | None, scaling: dict[str, Any] | None) -> list[str]:
    """Returns sentences about the best settings and the scaling law, where there are any."""
    lines = []
    groups = grouped_over_seeds(results, metric) if metric else []
    if groups and not all_equal(results) and cost(groups[0], str(metric)) < math.inf:
        best, values = groups[0], [result.value or 0 for result in groups[0]]
        settings = (
            " ".join(f"{key}={best[0].point.typed[key]}" for key in settings_without(best[0], SEEDS)) or "the one job"
        )
        spread = f", the mean of {len(best)} seeds, which spread by {statistics.stdev(values):.2g}" if best[1:] else ""
        lines.append(f"Best: {settings}, with {statistics.fmean(values):.4f}{spread}")
    if scaling:
        prediction = scaling["next"]
        floor = f"{scaling['floor']:.3f} ±{scaling['floor_margin']:.2g}" if scaling["sizes"] > 3 else "taken as 0"
        lines += [
            f"Over {scaling['sizes']} sizes, loss = floor + {scaling['coefficient']:.4g} x FLOPs^-exponent. The "
            f"exponent is {scaling['exponent']:.3f} ±{scaling['exponent_margin']:.2g} and the floor {floor}.",
            f"The next size, {prediction['parameters']:,} parameters and {prediction['flops']:.3g} FLOPs, would reach "
            f"{prediction['loss']:.3f} ±{prediction['loss_margin']:.2g}. Margins are for 95%.",
        ]
    return lines


def _scaling(results: Sequence[RunResult], metric: str) -> dict[str, Any] | None:
    """Fits a scaling law to the best settings of each model size, with each of their seeds.

    Returns None if none fits.
    """
    sizes = [grouped_over_seeds(group, metric)[0] for group in grouped(results, lambda result: result.parameters)]
    sizes = sorted((runs for runs in sizes if cost(runs, metric) < math.inf), key=lambda runs: runs[0].parameters)
    if len(sizes) < 3:
        return None
    from maxtext.tools.sweep.scaling import fit  # SciPy takes a moment to import.

    runs = [result for each in sizes for result in each]
    if not (law := fit([_flops(result) for result in runs], [result.value or 0 for result in runs])):
        return None
    before, last = sizes[-2][0], sizes[-1][0]
    flops = _flops(last) ** 2 / _flops(before)
    prediction = {"parameters": round(last.parameters**2 / before.parameters), "flops": flops}
    found: dict[str, Any] = {"sizes": len(sizes), "coefficient": law.coefficient}
    found |= {"exponent": law.exponent.value, "exponent_margin": law.exponent.margin}
    found |= {"floor": law.floor.value, "floor_margin": law.floor.margin}
    return found | {"next": prediction | {"loss": law.loss(flops).value, "loss_margin": law.loss(flops).margin}}


def _flops(result: RunResult) -> float:
    return FLOPS_PER_PETAFLOP * (result.total(PETAFLOPS) or 0)
