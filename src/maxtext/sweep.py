"""`python -m maxtext.sweep`."""

import json
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from maxtext import launch
from maxtext.command import run
from maxtext.configs import pyconfig
from maxtext.configs.files import user_path
from maxtext.errors import InputError, RunError, brief, note, warn
from maxtext.metrics import records
from maxtext.runtime import allocator, cluster, per_gpu
from maxtext.storage.outputs import check_json_report, write_report
from maxtext.tools.sweep import grid, report, results, reuse
from maxtext.tools.sweep.metric import check_grid


class Options(NamedTuple):
    settings: list[str]
    axes: list[grid.Axis]
    metric: str | None
    launch: list[str] | None  # The options of that command.


def main(argv: Sequence[Any]) -> None:
    """Trains every combination of some settings, and ranks the results. Run it again to go on, or to add values.

    --over KEY=A,B        An axis of the grid. KEY:OTHER=A:X,B:Y changes keys together, as a model's sizes do.
    --metric NAME         What ranks the runs. The default is a held-out cross-entropy, or else the training one.
    --launch OPTIONS      Submit the runs that have not started, with the options of launch, which take the rest of the
                          line. Without it, they train here, one after another.

    The runs are folders of run_name. With three or more model sizes, it also fits loss against compute.

    Example:
      python -m maxtext.sweep configs/runs/quickstart.yml run_name=rates grain_train_files=train.jsonl \\
        grain_eval_files=held_out.jsonl --over learning_rate=0.005,0.01,0.02 --over init_weights_seed=0,1
    """
    allocator.use_huge_pages()
    options = _options([str(word) for word in argv[1:]])
    given, beside = pyconfig.given_by([None, *options.settings])
    points, report_file = grid.points(given, beside, options.axes), pyconfig.peek("report_file", given)
    check_json_report("sweep", report_file)
    if options.launch is not None and "--dry-run" in options.launch:  # It asks no store.
        launch.submit_all([point.given for point in points], beside, options.launch)
        return
    check_grid([point.config for point in points], options.metric)
    points = [reuse.pinned(point) for point in points]
    before, failures = [results.result_of(point) for point in points], {}
    files = reuse.Files(on_cluster=options.launch is not None)
    for result in before:
        if result.status != results.WAITING:
            files.check(result.point.config, result.done)
    if options.launch is not None:
        waiting = [x.point.given for x in before if x.status == results.WAITING]
        failures = launch.submit_all(waiting, beside, options.launch)
    elif left := [x.point for x in before if not x.done]:
        if len(left) < len(points):
            note(f"{len(points) - len(left)} of the {len(points)} runs are done already")
        failures = _train_here(left)

    found = [x if x.done else results.result_of(x.point) for x in before]
    found = [
        x._replace(status=results.FAILED, message=why) if (why := failures.get(x.point.config.run_name)) else x
        for x in found
    ]
    metric, found = results.ranked(found, options.metric)
    linked = [key for axis in options.axes if len(axis[0]) > 1 for key in axis[0]]
    warnings = results.edges(found, metric, linked) if metric else []
    if results.all_equal(found):
        warnings.append("every run has the same value, so what the sweep varies has no effect on this metric")
    facts = report.as_json(found, metric, warnings)
    print(report.text(found, metric, facts["scaling"]))
    print(f"Curves: maxtext compare {points[0].config.run_directory.parent}/*")
    for warning in facts["warnings"]:
        warn(warning)
    if report_file:
        write_report(user_path(report_file), json.dumps(facts, indent=2) + "\n")
    if all(result.status == records.DIVERGED for result in found):
        warn("every run diverged. Try a lower learning_rate")
    if failures:
        raise RunError(f"{len(failures)} of the {len(points)} runs failed. The same command tries them again.")


def _train_here(points: Sequence[grid.Point]) -> dict[str, str]:
    if (peers := cluster.detect()) or per_gpu.wanted(points[0].config.hardware, peers):
        raise InputError(
            "A sweep trains in one process. For runs of several, give it --launch and that command's options."
        )

    from maxtext.tools.sweep.running import train_all  # Now that the settings are good, as it loads JAX.

    return train_all(points)


def _options(words: list[str]) -> Options:
    at = [*words, "--launch"].index("--launch")
    own = [part for word in words[:at] for part in (word.split("=", 1) if word.startswith("--") else [word])]
    settings, axes, metric, in_axes = [], [], None, False
    while own:
        word = own.pop(0)
        if word in ("--over", "--metric") and (not own or own[0].startswith("--")):
            raise InputError(f"{word} needs a value. See --help.")
        if word == "--metric":
            metric = own.pop(0)
        elif word == "--over" or (in_axes and grid.is_axis(word)):
            axes.append(grid.axis(own.pop(0) if word == "--over" else word))
            in_axes = True
        elif word.startswith("--"):
            raise InputError(f"{brief(word)} is not an option. These are: --over, --metric, and last --launch.")
        else:
            settings.append(word)
    if not axes:
        raise InputError("Say what to vary, as in --over learning_rate=1e-3,3e-3,1e-2.")
    return Options(settings, axes, metric, words[at + 1 :] if at < len(words) else None)


if __name__ == "__main__":
    run(main, sys.argv)
