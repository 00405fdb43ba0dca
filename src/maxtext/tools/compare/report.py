"""Compares runs, prints the result and writes its page."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from maxtext.errors import InputError, RunError
from maxtext.metrics import records
from maxtext.metrics.tables import aligned
from maxtext.storage import access, buckets
from maxtext.storage.outputs import check_replaceable, write_report
from maxtext.storage.paths import user_path
from maxtext.tools.compare.gaps import Gap, coverage, gaps, is_comparable, shown, verdict, why_inconclusive
from maxtext.tools.compare.page import page
from maxtext.tools.compare.ranking import differing_keys, rank, short_names
from maxtext.tools.compare.runs import Metrics, read_metrics

REPORTING_TOLERANCE = 1e-4


def compare(names: Sequence[str], first_steps: Sequence[int | None], tolerance: float | None, report_file: str) -> None:
    """Reports how the runs differ. Given a `tolerance`, it raises a RunError if any strays further from the first."""
    check_replaceable("report_file", user_path(report_file))
    paths = [user_path(name) for name in names]
    settings = [records.settings_of(path) if access.is_folder(path) else {} for path in paths]
    diverged = [index for index, path in enumerate(paths) if _has_diverged(path)]
    checking = tolerance is not None
    # Runs of other settings are meant to differ. A file of metrics does not tell its settings.
    are_experiments = all(settings) and bool(differing_keys(settings))
    if tolerance is None:
        tolerance = REPORTING_TOLERANCE

    with tempfile.TemporaryFile() as scratch:
        runs: list[Metrics] = []
        for index, path in enumerate(paths):
            if index in diverged and _is_empty(path / records.METRICS):
                runs.append({})
            else:
                runs.append(read_metrics(path, scratch, first_steps[index], is_comparable))
        table = rank(names, runs, settings, diverged)
        by_metric = checking or (len(runs) == 2 and not are_experiments)
        pairs = [gaps(runs[0], other, tolerance) for other in runs[1:] if by_metric]
        for name, found in zip(names[1:], pairs, strict=False):
            if not found and (checking or not all(settings)):  # Run folders can be a run and its branch.
                raise InputError(
                    f"{names[0]} and {name} share no metric at any step. Check the files and --first-steps."
                )

        found = pairs[0] if len(pairs) == 1 else []
        summary = verdict(found, tolerance) if found else table.summary
        notes = coverage(short_names(names), runs, found) if found else []
        found = shown(found)
        if found and table.metric and not (checking or all(settings)):  # These can be experiments too.
            html = page(names, runs, found, table.summary, [summary, *notes], table)
        else:
            html = page(names, runs, found, summary, notes, table)
        write_report(user_path(report_file), html)
        if found:
            print(*_gap_table(found), "", sep="\n")
            notes = [table.summary, *notes]
        print(*aligned(table.for_terminal), "", *notes, f"Curves: {report_file}", summary, sep="\n")
        if checking:
            _check_agreement(names, runs, pairs, tolerance)


def _has_diverged(path: Path) -> bool:
    return access.is_folder(path) and records.status_of(path)[0] == records.DIVERGED


def _is_empty(file: Path) -> bool:
    return access.is_file(file) and not buckets.stamp(file)[0]


def _gap_table(found: Sequence[Gap]) -> list[str]:
    rows = [["metric", "steps", "largest gap", "at step", "parts at step"]]
    for gap in found:
        first = "-" if gap.first_beyond is None else str(gap.first_beyond)
        rows.append([gap.metric, str(gap.steps), f"{gap.largest:.1e}", str(gap.largest_at), first])
    return aligned(rows)


def _check_agreement(
    names: Sequence[str], runs: Sequence[Metrics], pairs: Sequence[list[Gap]], tolerance: float
) -> None:
    """Raises a RunError unless each run agrees with the first. `pairs` holds the gaps of each later run."""
    for name, other, found in zip(names[1:], runs[1:], pairs, strict=True):
        which = f" {name} against the first: {verdict(found, tolerance)}" if len(runs) > 2 else ""
        if found[0].first_beyond is not None:
            raise RunError(f"The runs differ by more than --tolerance {tolerance:g}.{which}")
        if reason := why_inconclusive(runs[0], other, found):
            raise RunError(
                f"The check of {name} fails, as {reason}. Without --tolerance, what they share is only reported."
            )
