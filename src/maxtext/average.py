"""The arguments of `maxtext average`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import POSITIVE_INTEGER, Parser
from maxtext.command import run
from maxtext.tools.average import average


def main(argv: Sequence[Any]) -> None:
    """Writes the mean of checkpoints' weights as a run, which export, eval, generate and load_parameters_path take.

    A run stands for its newest checkpoint, or with --last for its newest N. The checkpoints must descend from the
    same weights, and each counts once. Memory holds one block of one array at a time, however large the model.

    Example:
      python -m maxtext.average maxtext_output/mean maxtext_output/first --last 5
    """
    parser = Parser("average", main, takes_config=False)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder, on a disk or in a bucket")
    parser.add_argument("sources", metavar="CHECKPOINT", nargs="+", help="a run's folder, or RUN/checkpoints/STEP")
    parser.add_argument(
        "--last", metavar="N", type=POSITIVE_INTEGER, default=1, help="take each run's newest N checkpoints"
    )
    options = parser.parse(argv)
    average(options.out, options.sources, options.last)


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
