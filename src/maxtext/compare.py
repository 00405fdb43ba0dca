"""`python -m maxtext.compare`."""

import argparse
import math
import sys
from collections.abc import Sequence
from typing import Any

from maxtext.command import run
from maxtext.comparison.gaps import coverage, gaps, verdict, weakness
from maxtext.comparison.page import page
from maxtext.comparison.runs import read_run
from maxtext.configs.files import user_path
from maxtext.configs.outputs import check_replaceable, write_report
from maxtext.errors import InputError, RunError

REPORTING_TOLERANCE = 1e-4


def main(argv: Sequence[Any]) -> None:
    """Compares two runs metric by metric, says where they first part, and writes a page of their curves.

    usage: compare A B [--tolerance GAP] [--report-file PAGE.html] [--first-steps A B]

    A and B are our metrics_file, MaxText's, or OLMo-core's metrics as JSON lines or a Weights & Biases CSV export.
      --tolerance    Exit 1 on a larger relative gap, or if one run stops early.
                     Without it, gaps above 1e-4 are only reported.
      --report-file  Where the page goes. The default is compare.html.
      --first-steps  The number that each file gives its first step. By default 1 for OLMo-core's names, else 0.

    Example:
      python -m maxtext.compare olmo_core.csv replay.jsonl --tolerance 1e-4
    """
    options = _options(argv)
    check_replaceable("report_file", user_path(options.report_file))
    names = options.a, options.b
    a, b = (read_run(user_path(name), first) for name, first in zip(names, options.first_steps, strict=True))
    tolerance = REPORTING_TOLERANCE if options.tolerance is None else options.tolerance
    found = gaps(a, b, tolerance)
    if not found:
        raise InputError(f"{options.a} and {options.b} share no metric at any step. Check the files and --first-steps.")

    width = max(len(gap.metric) for gap in found)
    print(f"{'metric':<{width}}  steps  largest gap  at step  parts at step")
    for gap in found:
        parts = "-" if gap.first_beyond is None else gap.first_beyond
        print(f"{gap.metric:<{width}}  {gap.steps:>5}  {gap.largest:>11.1e}  {gap.largest_at:>7}  {parts:>13}")
    summary, notes = verdict(found, tolerance), coverage(a, b, found)
    write_report(user_path(options.report_file), page(names, (a, b), found, summary, notes))
    print("", *notes, f"Curves: {options.report_file}", summary, sep="\n")
    if options.tolerance is not None and found[0].first_beyond is not None:
        raise RunError(f"The runs differ by more than --tolerance {tolerance:g}.")
    if options.tolerance is not None and (reason := weakness(a, b, found)):
        raise RunError(f"The check fails, as {reason}. Without --tolerance, what they share is only reported.")


def _options(argv: Sequence[Any]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="maxtext compare", add_help=False)
    parser.add_argument("a")
    parser.add_argument("b")
    parser.add_argument("--tolerance", type=float)
    parser.add_argument("--report-file", "--report_file", default="compare.html")
    parser.add_argument("--first-steps", type=int, nargs=2, default=(None, None))
    # The other commands spell this as a key.
    options = parser.parse_args(
        [f"--{word}" if word.startswith("report_file=") else word for word in map(str, argv[1:])]
    )
    if options.tolerance is not None and not 0 <= options.tolerance < math.inf:
        raise InputError(f"--tolerance {options.tolerance} must be a relative gap of 0 or more, such as 1e-4.")
    if not options.report_file.lower().endswith(".html"):
        raise InputError(f"--report-file {options.report_file} must end in .html.")
    return options


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
