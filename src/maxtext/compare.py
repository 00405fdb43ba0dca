"""The arguments of `maxtext compare`."""

import argparse
import itertools
import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import Parser, number
from maxtext.command import run
from maxtext.errors import InputError, brief
from maxtext.tools.compare.report import compare


def main(argv: Sequence[Any]) -> None:
    """Compares runs: the settings that differ, who is ahead at equal tokens, and a page of their curves.

    RUN is a run's folder, our metrics_file, MaxText's, or OLMo-core's metrics as JSON lines or a Weights & Biases CSV
    export. Unless their settings differ, two runs are also compared metric by metric, to find where they part.

    Examples:
      python -m maxtext.compare maxtext_output/rates/*
      python -m maxtext.compare olmo_core.csv replay.jsonl --tolerance 1e-4
    """
    parser = Parser("compare", main, takes_config=False)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder, or a file of its metrics")
    parser.add_argument(
        "--tolerance",
        metavar="GAP",
        type=number(float, lambda gap: gap >= 0, "a relative gap of 0 or more, such as 1e-4"),
        help="exit 1 if a run differs from the first by a larger relative gap, or if one stops early. "
        "Without it, gaps above 1e-4 are only reported",
    )
    parser.add_key("report_file", metavar="PAGE.html", default="compare.html", help="the default is compare.html")
    parser.add_argument(
        "--first-steps",
        metavar="A B ...",
        type=_step_numbers,
        help="the number that each file gives its first step. By default 1 for OLMo-core's names, else 0",
    )
    options = parser.parse(_with_first_steps_joined([str(word) for word in argv]))
    first_steps = [None] * len(options.runs) if options.first_steps is None else options.first_steps
    if len(first_steps) != len(options.runs):
        raise InputError(f"--first-steps needs a whole number for each of the {len(options.runs)} runs.")
    if options.tolerance is not None and len(options.runs) < 2:
        raise InputError("--tolerance needs a second run to check.")
    if not options.report_file.lower().endswith(".html"):
        raise InputError(f"--report-file {options.report_file} must end in .html.")
    compare(options.runs, first_steps, options.tolerance, options.report_file)


def _with_first_steps_joined(words: list[str]) -> list[str]:
    """Joins the numbers after --first-steps into one word, as argparse would also take the runs that follow them."""
    if "--first-steps" not in words:
        return words
    start = words.index("--first-steps")
    numbers = list(itertools.takewhile(lambda word: word.lstrip("-").isdecimal(), words[start + 1 :]))
    return [*words[:start], f"--first-steps={' '.join(numbers)}", *words[start + 1 + len(numbers) :]]


def _step_numbers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split()]
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{brief(text)} must be whole numbers, as in --first-steps 0 1") from error


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
