"""The arguments of `maxtext control`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import Parser
from maxtext.command import run
from maxtext.monitoring.requests import SAVE, STOP
from maxtext.tools.control.command import STATUS, control


def main(argv: Sequence[Any]) -> None:
    """Asks after a run, or asks something of it, from any machine that can reach its folder or bucket.

    status  says whether it is running, stopped, failed, finished or silent, with its step, loss, speed and time left
    save    makes it write a checkpoint and go on
    stop    makes it write a checkpoint and exit with 0, so that no launcher starts it again

    Examples:
      python -m maxtext.control maxtext_output/first status
      python -m maxtext.control gs://my-bucket/runs/first stop
    """
    parser = Parser("control", main, takes_config=False)
    parser.add_argument("run", metavar="RUN", help="the run's folder: BASE_OUTPUT_DIRECTORY/RUN_NAME")
    parser.add_argument("action", choices=(STATUS, SAVE, STOP))
    parser.add_argument("--no-wait", action="store_true", help="leave the request, and do not wait for its result")
    parser.add_key("report_file", metavar="FILE.json", default="", help="also write the status there")
    options = parser.parse(argv)
    if options.no_wait and options.action == STATUS:
        parser.error("--no-wait is for save and stop")
    control(options.run, options.action, not options.no_wait, options.report_file)


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
