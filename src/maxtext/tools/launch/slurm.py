"""Writes and submits a Slurm batch script, which saves the run before its time is up and then requeues it."""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from maxtext.configs.schema import Config
from maxtext.errors import LOST_PEER, InputError, RunError, note
from maxtext.metrics.records import replace
from maxtext.runtime.cluster import cpu_devices
from maxtext.storage import access
from maxtext.tools.launch.containers import Container
from maxtext.tools.launch.machines import Machines

OPTIONS = ("--time", "--partition", "--account", "--qos", "--reservation")
DERIVED = ("--workload", "--max-restarts", "--termination-grace-period-seconds")
# After a lone --, these would undo what was planned and checked.
NOT_PASSED_ON = (
    "--nodes",
    "--ntasks",
    "--time=",
    "--job-name",
    "--signal",
    "--no-requeue",
    "--wrap",
    "-N",
    "-n",
    "-t",
    "-J",
)
DEFAULT_TIME = "24:00:00"
LONGEST_WARNING = 65535  # Seconds, for --signal.
BODY = """
cd {folder}
{setup}unset "${{!M_@}}"  # Their values are among the settings below.
{exports}# A cancellation or a preemption signals this shell too. It must stay until the run has saved.
trap true TERM
trap 'kill -USR1 $!' USR1  # From scancel --batch or --full. The run saves and goes on.
srun --cpu-bind=none {python} -m maxtext.train base.yml {settings} &
while wait $!; code=$?; kill -0 $! 2>/dev/null; do true; done

# 143: it saved after a signal. {lost_peer}: a fault that a restart can cure. A job that was cancelled is not RUNNING.
if (( {resumes} && (code == 143 || (code == {lost_peer} && ${{SLURM_RESTART_COUNT:-0}} < {restarts})) )) &&
  [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
"""


class Allocation(NamedTuple):
    """The nodes that a job asks for, with the tasks and GPUs of each."""

    nodes: int
    tasks: int  # On each node.
    gpus: int


def allocation(target: Machines | None, nodes: int, tasks: int | None) -> Allocation:
    """Returns the allocation for a job. Without a `target`, the job runs on CPUs."""
    if target and target.topology.chip.platform != "gpu":
        raise InputError(
            "--slurm is for GPUs, as in compile_topology=h100-64, or for hardware=cpu. Remove it for TPUs."
        )
    gpus = target.topology.devices if target else 0
    if tasks is not None and (tasks < 1 or (gpus and tasks not in (1, gpus))):
        raise InputError(f"--tasks-per-node must be {f'1 or {gpus}' if gpus else 'positive'}.")
    return Allocation(nodes, tasks or 1, gpus)


def cpus(config: Config, size: Allocation, variables: Sequence[str]) -> tuple[int, int]:
    """Returns the devices and the slices of a job on CPUs, whose tasks inherit this process's environment."""
    given = os.environ | dict(pair.split("=", 1) for pair in variables)
    asked = math.prod(size for key, size in config if key.startswith("dcn_") and size > 1)
    devices = size.nodes * size.tasks * (cpu_devices(given) or 1)
    return devices, config.num_slices if config.num_slices > 0 else asked


class Site(NamedTuple):
    """The environment in which the tasks are started on this cluster."""

    variables: Sequence[str]  # NAME=VALUE
    setup: Sequence[str]  # Lines of shell.
    container: Container | None
    sbatch_options: Sequence[str]  # Further options of sbatch.


def script(config: Config, size: Allocation, settings: Sequence[str], options: Mapping[str, str], site: Site) -> str:
    """Returns the batch script. `settings` and `options` must have only characters that mean nothing to a shell."""
    grace, limit = int(options["--termination-grace-period-seconds"]), options.get("--time", DEFAULT_TIME)
    if _seconds(limit) < 2 * grace or grace > LONGEST_WARNING:
        raise InputError(
            f"--time {limit} must be twice the {grace} s that the run gets to save in. Raise it, or lower "
            "--termination-grace-period-seconds."
        )
    directives = [f"--job-name={options['--workload']}", f"--nodes={size.nodes}", f"--ntasks-per-node={size.tasks}"]
    if size.gpus:
        directives += [f"--gpus-per-node={size.gpus}", "--exclusive"]
        # --exclusive gives all cores, but only the site's default of memory. A save copies the whole state to the host.
        if not any(re.match(r"--mem(=|-per-|$)", option) for option in site.sbatch_options):
            directives.append("--mem=0")
    directives += [f"{name}={value}" for name, value in ({"--time": limit} | dict(options)).items() if name in OPTIONS]
    directives += [f"--signal=TERM@{grace}", "--requeue" if config.enable_checkpointing else "--no-requeue"]
    setup = [f"eval {shlex.quote(line)}" for line in site.setup]
    python = [sys.executable]
    if site.container:
        python = [*site.container.srun_words(site.variables, size.gpus > 0), "python3"]
        if not access.is_remote(config.run_directory):  # It must be there to be mounted.
            setup.append(f"mkdir -p {shlex.quote(str(config.run_directory))}")
    body = BODY.format(
        setup="".join(f"{line} || exit 1\n" for line in setup),
        exports="".join(f"export {shlex.quote(pair)}\n" for pair in site.variables),
        folder=f"{shlex.quote(str(Path.cwd()))} || exit 1",
        python=shlex.join(python),
        settings=" ".join(settings),
        resumes=int(config.enable_checkpointing),
        lost_peer=LOST_PEER,
        restarts=int(options["--max-restarts"]),
    )
    return "#!/bin/bash\n" + "".join(f"#SBATCH {each}\n" for each in [*directives, "--open-mode=append"]) + body


def submit(config: Config, name: str, text: str, sbatch_options: Sequence[str]) -> None:
    """Gives the script to sbatch. It is kept in the run's folder, or in the current one if the run is in a bucket."""
    if not shutil.which("sbatch"):
        raise InputError("sbatch is not on the PATH. Run this on a login node, or add --dry-run to print the script.")
    queue = ["squeue", "--noheader", "--me", "--name", name, "--format", "%i"]
    if waiting := subprocess.run(queue, capture_output=True, text=True).stdout.split():
        raise RunError(
            f"Job {waiting[0]} of Slurm is {name} already. Cancel it, or give another run_name or --workload."
        )
    path = (Path.cwd() if access.is_remote(config.run_directory) else config.run_directory) / f"{name}.sbatch"
    replace(path, text.encode())
    note(f"wrote {path}")
    if code := subprocess.run(["sbatch", *sbatch_options, str(path)]).returncode:
        raise RunError(f"sbatch ended with the code {code}. Its own message is above.")


def _seconds(limit: str) -> int:
    """Converts a time limit to seconds. Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not (found := re.fullmatch(r"(?:(\d{1,5})-)?(\d{1,7}(?::\d{1,2}){0,2})", limit)):
        raise InputError(f"--time {limit} must be minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS, as in 24:00:00.")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(found[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
