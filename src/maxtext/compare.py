"""`python -m maxtext.compare`."""

import argparse
import itertools
import math
import sys
import tempfile
from collections.abc import Sequence
from typing import IO, Any

from maxtext.command import run
from maxtext.configs.files import user_path
from maxtext.errors import InputError, RunError
from maxtext.metrics import records
from maxtext.metrics.tables import aligned
from maxtext.storage import access, buckets
from maxtext.storage.outputs import check_replaceable, write_report
from maxtext.tools.compare.gaps import coverage, gaps, is_comparable, verdict, weakness
from maxtext.tools.compare.page import page
from maxtext.tools.compare.runs import read_metrics
from maxtext.tools.compare.standing import standing

REPORTING_TOLERANCE = 1e-4


def main(argv: Sequence[Any]) -> None:
    """Compares runs: the settings that differ, who is ahead at equal tokens, and a page of their curves.

    usage: compare A B [C ...] [--tolerance GAP] [--report-file PAGE.html] [--first-steps A B [C ...]]

    Each is a run's folder, our metrics_file, MaxText's, or OLMo-core's metrics as JSON lines or a Weights & Biases CSV
    export. Two runs are also compared metric by metric, to find where they first part.
      --tolerance    Exit 1 if a run differs from the first by a larger relative gap, or if one stops early.
                     Without it, gaps above 1e-4 are only reported.
      --report-file  Where the page goes. The default is compare.html.
      --first-steps  The number that each file gives its first step. By default 1 for OLMo-core's names, else 0.

    Examples:
      python -m maxtext.compare maxtext_output/rates/*
      python -m maxtext.compare olmo_core.csv replay.jsonl --tolerance 1e-4
    """
    options = _options(argv)
    check_replaceable("report_file", user_path(options.report_file))
    with tempfile.TemporaryFile() as scratch:
        _compare(options, scratch)


def _compare(options: argparse.Namespace, scratch: IO[bytes]) -> None:
    paths, checking = [user_path(name) for name in options.runs], options.tolerance is not None
    folders = [path if access.is_folder(path) else None for path in paths]
    settings = [records.settings_of(folder) if folder else {} for folder in folders]
    diverged = [n for n, folder in enumerate(folders) if folder and records.status_of(folder)[0] == records.DIVERGED]
    empty = [n for n in diverged if access.is_file(file := paths[n] / records.METRICS) and not buckets.stamp(file)[0]]
    runs = [
        {} if n in empty else read_metrics(path, scratch, options.first_steps[n], is_comparable)
        for n, path in enumerate(paths)
    ]
    table = standing(options.runs, runs, settings, diverged)
    tolerance = options.tolerance if checking else REPORTING_TOLERANCE
    pairs = [gaps(runs[0], other, tolerance) for other in runs[1:]] if checking or len(runs) == 2 else []
    for name, found in zip(options.runs[1:], pairs, strict=False):
        if not found and (checking or not all(settings)):  # Run folders can be a run and its branch.
            raise InputError(
                f"{options.runs[0]} and {name} share no metric at any step. Check the files and --first-steps."
            )

    found = pairs[0] if len(runs) == 2 else []
    summary, notes = (verdict(found, tolerance), coverage(runs[0], runs[1], found)) if found else (table.summary, [])
    write_report(user_path(options.report_file), page(options.runs, runs, found, summary, notes, table))
    if found:
        rows = [["metric", "steps", "largest gap", "at step", "parts at step"]]
        for gap in found:
            parts = "-" if gap.first_beyond is None else str(gap.first_beyond)
            rows.append([gap.metric, str(gap.steps), f"{gap.largest:.1e}", str(gap.largest_at), parts])
        print(*aligned(rows), "", sep="\n")
    print(*aligned(table.upright), "", *([table.summary] if found else []), *notes, sep="\n")
    print(f"Curves: {options.report_file}", summary, sep="\n")
    for name, other, found in zip(options.runs[1:], runs[1:], pairs if checking else (), strict=False):
        which = f" {name} against the first: {verdict(found, tolerance)}" if len(runs) > 2 else ""
        if found[0].first_beyond is not None:
            raise RunError(f"The runs differ by more than --tolerance {tolerance:g}.{which}")
        if reason := weakness(runs[0], other, found):
            raise RunError(
                f"The check of {name} fails, as {reason}. Without --tolerance, what they share is only reported."
            )


def _options(argv: Sequence[Any]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="maxtext compare", add_help=False)
    parser.add_argument("runs", metavar="RUN", nargs="+")
    parser.add_argument("--tolerance", type=float)
    parser.add_argument("--report-file", "--report_file", default="compare.html")
    parser.add_argument("--first-steps", type=lambda text: [int(word) for word in text.split()])
    # The other commands spell this as a key.
    words = [f"--{word}" if word.startswith("report_file=") else word for word in map(str, argv[1:])]
    if "--first-steps" in words:  # Its numbers become one word, as runs can follow them.
        at = words.index("--first-steps")
        numbers = list(itertools.takewhile(lambda word: word.lstrip("-").isdecimal(), words[at + 1 :]))
        words[at : at + 1 + len(numbers)] = [f"--first-steps={' '.join(numbers)}"]
    options = parser.parse_intermixed_args(words)
    options.first_steps = [None] * len(options.runs) if options.first_steps is None else options.first_steps
    if len(options.first_steps) != len(options.runs):
        raise InputError(f"--first-steps needs a whole number for each of the {len(options.runs)} runs.")
    if options.tolerance is not None and len(options.runs) < 2:
        raise InputError("--tolerance needs a second run to check.")
    if options.tolerance is not None and not 0 <= options.tolerance < math.inf:
        raise InputError(f"--tolerance {options.tolerance} must be a relative gap of 0 or more, such as 1e-4.")
    if not options.report_file.lower().endswith(".html"):
        raise InputError(f"--report-file {options.report_file} must end in .html.")
    return options


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
