"""The arguments of `maxtext launch`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import Parser
from maxtext.command import run
from maxtext.tools.launch import slurm
from maxtext.tools.launch.options import SCHEDULER_OPTIONS, XPK_OPTIONS, LaunchOptions
from maxtext.tools.launch.submit import submit


def main(argv: Sequence[Any]) -> None:
    """Checks a job, shows its cost, warns of likely mistakes, and submits it: to GKE with xpk, or to Slurm.

    Example:
      python -m maxtext.launch base.yml run_name=first model_name=llama3.1-8b compile_topology=v6e-256 \\
        per_device_batch_size=2 base_output_directory=gs://my-bucket/runs --cluster mine --docker-image my/image:1
    """
    submit(parse(argv))


def parse(argv: Sequence[Any]) -> LaunchOptions:
    """Returns the checked options of this command, which `sweep --launch` also takes."""
    values = vars(_parser().parse(argv))
    given = {name: values.pop(name) for name in SCHEDULER_OPTIONS}
    scheduler = {name: value for name, value in given.items() if value is not None}
    passed_through = values.pop("passed_through") or []
    return LaunchOptions(scheduler=scheduler, passed_through=passed_through, **values)


def _parser() -> Parser:
    parser = Parser("launch", main)
    parser.pass_through_after("--")
    add = parser.add_argument
    add("--dry-run", action="store_true", help="print xpk's arguments as a JSON list, or the batch script, and stop")
    add("--ignore-fit", action="store_true", help="submit a job that the planner expects not to fit")
    add("--tpu-type", "--device-type", dest="device_type", metavar="TYPE", help="in place of compile_topology")
    add(
        "--num-slices",
        "--num-nodes",
        dest="count",
        metavar="N",
        type=int,
        help="in place of compile_topology_num_slices",
    )
    add("--env", metavar="NAME=VALUE", action="append", default=[], help="a variable for the job. Repeatable")

    gke = parser.add_argument_group(
        "GKE",
        "--cluster and --docker-image are needed. The image has this package, as the Dockerfile builds it.\n"
        "These options are xpk's. Its others can follow a lone --.",
    )
    gke.add_argument("--storage", metavar="NAME", action="append", default=[], help="repeatable")
    on_slurm = parser.add_argument_group("Slurm", "Other options of sbatch can follow a lone --.")
    add = on_slurm.add_argument
    add("--slurm", action="store_true", help="write a batch script, and give it to sbatch")
    add("--tasks-per-node", metavar="N", type=int, help="with hardware=cpu, or to have a task for each GPU")
    add("--ignore-missing", action="store_true", help="submit a job whose files are not here, or not yet")
    add(
        "--setup",
        metavar="LINE",
        action="append",
        default=[],
        help="shell to run before the tasks start, as in 'module load nccl'. Repeatable",
    )
    add("--container-image", metavar="IMAGE", help="run in this image, with Pyxis, or with Apptainer for a .sif file")
    add(
        "--container-mounts",
        metavar="A:B,...",
        action="append",
        default=[],
        help="mounts besides the current folder and base_output_directory",
    )

    for name in SCHEDULER_OPTIONS:
        if name not in XPK_OPTIONS:
            on_slurm.add_argument(name, dest=name, metavar="VALUE", help="as for sbatch")
        elif name in slurm.OPTIONS + slurm.DERIVED:
            gke.add_argument(name, dest=name, metavar="VALUE", help="also with --slurm")
        else:
            gke.add_argument(name, dest=name, metavar="VALUE")
    return parser


if __name__ == "__main__":
    run(main, sys.argv)
