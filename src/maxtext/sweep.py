"""The arguments of `maxtext sweep`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext import launch
from maxtext.arguments import Parser
from maxtext.command import run
from maxtext.errors import InputError
from maxtext.tools.sweep import grid
from maxtext.tools.sweep.command import sweep


def main(argv: Sequence[Any]) -> None:
    """Trains every combination of some settings, and ranks the results. Run it again to go on, or to add values.

    The runs are folders of run_name. With three or more model sizes, it also fits loss against compute.
    They train here, one after another. With --launch OPTIONS, those that have not started are submitted instead. The
    OPTIONS are those of launch, and take the rest of the line. report_file can end in .json or .html.

    Example:
      python -m maxtext.sweep configs/runs/quickstart.yml run_name=rates grain_train_files=train.jsonl \\
        grain_eval_files=held_out.jsonl --over learning_rate=0.005,0.01,0.02 --over init_weights_seed=0,1
    """
    parser = Parser("sweep", main)
    parser.add_argument(
        "--over",
        metavar="KEY=A,B",
        action="append",
        default=[],
        help="an axis of the grid. KEY:OTHER=A:X,B:Y changes keys together, as a model's sizes do",
    )
    parser.add_argument(
        "--metric",
        metavar="NAME",
        help="what ranks the runs. The default is a held-out cross-entropy, or else the training one",
    )
    parser.pass_through_after("--launch")
    options = parser.parse(_with_axes_marked([str(word) for word in argv]))
    if not options.over:
        raise InputError("Say what to vary, as in --over learning_rate=1e-3,3e-3,1e-2.")
    axes = [grid.axis(word) for word in options.over]
    launch_options = None if options.passed_through is None else launch.parse([None, *options.passed_through])
    sweep(options.settings, axes, options.metric, launch_options)


def _with_axes_marked(words: list[str]) -> list[str]:
    """Gives an --over of its own to each KEY=A,B after the first --over, so that axes and settings can be mixed."""
    marked, after_over = words[:1], False
    for position, word in enumerate(words[1:], 1):
        if word == "--launch":
            return marked + words[position:]
        is_value = words[position - 1] in ("--over", "--metric")
        marked.append(f"--over={word}" if after_over and not is_value and grid.is_axis(word) else word)
        if word.partition("=")[0] == "--over":
            after_over = True
    return marked


if __name__ == "__main__":
    run(main, sys.argv)
