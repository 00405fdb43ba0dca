"""The arguments of `maxtext explain`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import POSITIVE_INTEGER, Parser, number
from maxtext.command import run
from maxtext.tools.explain.command import explain

STEP = number(int, lambda step: step >= 0, "a step's number, counted from 0")


def main(argv: Sequence[Any]) -> None:
    """Replays a run from a checkpoint up to a step, and says why its loss spiked. It changes nothing of the run.

    It tells whether the step came out as it was logged, which documents had the most excess loss, which layers stood
    out and since when, and the command that goes on without those batches. Run it on the job's devices, or on fewer.
    The settings are the run's own. KEY=VALUE can change the mesh, the kernels and where files are, and name plugins.

    Example:
      python -m maxtext.explain maxtext_output/first --step 40 report_file=spike.html report_file=spike.json
    """
    parser = Parser("explain", main, takes_config=False)
    parser.add_argument("run", metavar="RUN", help="a run's folder, on a disk or in a bucket")
    parser.add_argument("settings", metavar="KEY=VALUE", nargs="*", default=[], help="as in ici_tensor_parallelism=4")
    parser.add_key("step", metavar="N", type=STEP, required=True, help="the step to explain, as the metrics number it")
    parser.add_key(
        "checkpoint", metavar="N", type=STEP, help="replay from this checkpoint. By default, one from before the spike"
    )
    parser.add_key(
        "rewind", metavar="K", type=POSITIVE_INTEGER, help="explain the steps that the run's Kth rewind has undone"
    )
    parser.add_key(
        "report_file", metavar="FILE", action="append", help="FILE.html or FILE.json, or both. By default explain.html"
    )
    explain(parser.parse(argv), argv[1:])


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
