"""Trains or submits the runs of a sweep that are not done, and reports the ranking."""

import json
from collections.abc import Sequence

from maxtext.configs import pyconfig
from maxtext.errors import InputError, RunError, note, warn
from maxtext.metrics import records
from maxtext.runtime import allocator, cluster, per_gpu
from maxtext.storage.outputs import check_writable, write_report
from maxtext.storage.paths import user_path
from maxtext.tools.launch.options import LaunchOptions
from maxtext.tools.launch.submit import submit_all
from maxtext.tools.sweep import grid, report, results, reuse
from maxtext.tools.sweep.metric import check_grid


def sweep(settings: Sequence[str], axes: Sequence[grid.Axis], metric: str | None, launch: LaunchOptions | None) -> None:
    """Runs the grid of `axes` over the job in `settings`. Without `launch`, the runs train in this process."""
    allocator.use_huge_pages()
    given, beside = pyconfig.given_by([None, *settings])
    points, report_file = grid.points(given, beside, axes), pyconfig.peek("report_file", given)
    if report_file and not report_file.lower().endswith((".json", ".html")):
        raise InputError(f"report_file={report_file}: sweep writes JSON or a page. End the name in .json or .html.")
    check_writable("report_file", report_file)
    if launch and launch.dry_run:  # It asks no store.
        submit_all([point.given for point in points], beside, launch)
        return
    check_grid([point.config for point in points], metric)
    points = [reuse.pinned(point) for point in points]
    before = [results.result_of(point) for point in points]
    files = reuse.CurrentInputs(on_cluster=launch is not None)
    for result in before:
        if result.status != results.WAITING:
            files.check(result.point.config, result.done)

    failures = {}
    if launch:
        waiting = [result.point.given for result in before if result.status == results.WAITING]
        failures = submit_all(waiting, beside, launch)
    elif left := [result.point for result in before if not result.done]:
        if len(left) < len(points):
            note(f"{len(points) - len(left)} of the {len(points)} runs are done already")
        failures = _train_here(left)

    _report([_refreshed(result, failures) for result in before], axes, metric, report_file)
    if failures:
        raise RunError(f"{len(failures)} of the {len(points)} runs failed. The same command tries them again.")


def _refreshed(result: results.RunResult, failures: dict[str, str]) -> results.RunResult:
    """Returns a run's result after the attempt to train or submit it."""
    if not result.done:
        result = results.result_of(result.point)
    if message := failures.get(result.point.config.run_name):
        return result._replace(status=records.FAILED, message=message)
    return result


def _report(found: list[results.RunResult], axes: Sequence[grid.Axis], metric: str | None, report_file: str) -> None:
    """Ranks the results, prints them with any warnings, and writes the report_file."""
    folder = found[0].point.config.run_directory.parent
    metric, found = results.ranked(found, metric)
    linked = [key for axis in axes if len(axis[0]) > 1 for key in axis[0]]
    warnings = results.edge_warnings(found, metric, linked) if metric else []
    if results.all_equal(found):
        warnings.append("every run has the same value, so what the sweep varies has no effect on this metric")
    facts = report.as_json(found, metric, warnings)
    print(report.text(found, metric, facts["scaling"]))
    print(f"Curves: maxtext compare {folder}/*")
    for warning in facts["warnings"]:
        warn(warning)
    if report_file.lower().endswith(".html"):
        write_report(user_path(report_file), report.page(found, metric, facts["scaling"], warnings))
    elif report_file:
        write_report(user_path(report_file), json.dumps(facts, indent=2) + "\n")
    if all(result.status == records.DIVERGED for result in found):
        warn("every run diverged. Try a lower learning_rate")


def _train_here(points: Sequence[grid.Point]) -> dict[str, str]:
    """Trains the runs in this process, and returns the messages of those that failed, by run_name."""
    if (peers := cluster.detect()) or per_gpu.wanted(points[0].config.hardware, peers):
        raise InputError(
            "A sweep trains in one process. For runs of several, give it --launch and that command's options."
        )

    from maxtext.tools.sweep.training import train_all  # Now that the settings are good, as it loads JAX.

    return train_all(points)
