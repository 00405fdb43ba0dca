"""The arguments of `maxtext plan`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import POSITIVE_NUMBER, Parser
from maxtext.command import run
from maxtext.planner.duration import Conditions
from maxtext.tools.plan import PlanOptions, plan_job


def main(argv: Sequence[Any]) -> None:
    """Predicts whether a job fits on compile_topology, how fast it runs and what it costs. It loads no JAX.

    Example:
      python -m maxtext.plan base.yml model_name=llama3.1-70b compile_topology=v5p-256 max_target_length=8192 \\
        per_device_batch_size=4 steps=250000 report_file=plan.html --search
    """
    parser = Parser("plan", main)
    parser.add_argument(
        "--search",
        action="store_true",
        help="rank the layouts, batch splits and remat policies at the same global batch, and print a train command",
    )
    parser.add_argument(
        "--verify", action="store_true", help="also compile the job, or the best three, and show the compiler's memory"
    )
    parser.add_argument(
        "--chip",
        metavar="FILE",
        help="plan for compile_topology_num_slices nodes of your own chip: one entry of hardware.yml, as a YAML file",
    )
    parser.add_argument(
        "--calibrate",
        metavar="PATH",
        help="scale the speed by what was measured: a report of check, a run's folder or its metrics",
    )
    defaults = Conditions()
    parser.add_argument(
        "--chip-hours-per-failure",
        metavar="N",
        type=POSITIVE_NUMBER,
        default=defaults.chip_hours_per_failure,
        help="how often a job is lost (default: %(default)g)",
    )
    parser.add_argument(
        "--restart-minutes",
        metavar="N",
        type=POSITIVE_NUMBER,
        default=defaults.restart_minutes,
        help="how long it then takes to train again (default: %(default)g)",
    )
    values = parser.parse(argv)
    conditions = Conditions(
        chip_hours_per_failure=values.chip_hours_per_failure, restart_minutes=values.restart_minutes
    )
    plan_job(values.settings, PlanOptions(values.search, values.verify, values.chip, values.calibrate, conditions))


if __name__ == "__main__":
    run(main, sys.argv)
