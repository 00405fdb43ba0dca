"""`python -m maxtext.launch`."""

import argparse
import json
import math
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from maxtext.command import run
from maxtext.configs.budget import at_batch_size, sized
from maxtext.configs.derived import stages
from maxtext.configs.files import Settings
from maxtext.configs.pyconfig import announced, given_by
from maxtext.configs.schema import Config
from maxtext.errors import CommandError, InputError, RunError, brief, note, warn
from maxtext.launching import mistakes, slurm, workload
from maxtext.launching.machines import Machines, machines
from maxtext.planner.memory import Memory
from maxtext.planner.shape import shape_of
from maxtext.planner.trainer import plan
from maxtext.specs.hardware import GIB
from maxtext.specs.model import model_spec
from maxtext.trainers.pre_train.train import trainable

PASSED_ON = (
    "--cluster",
    "--docker-image",
    "--project",
    "--zone",
    "--priority",
    "--namespace",
    "--reservation",
    "--docker-image-pull-secret",
    "--ttl-seconds-after-finished",
    "--output-manifest-file",
    "--max-restarts",
    "--termination-grace-period-seconds",
    "--workload",
)
NOT_PASSED_ON = ("--env", "--comm", "--num-", "--tpu", "--devi", "--workl")
RESTARTS, GRACE_SECONDS = 20, 300


def main(argv: Sequence[Any]) -> None:
    """Checks a job, shows its cost, warns of likely mistakes, and submits it: to GKE with xpk, or to Slurm.

    --cluster NAME, --docker-image IMAGE  Both are needed. The image has this package, as the Dockerfile builds it.
    --dry-run                             Print xpk's arguments as a JSON list, and submit nothing.
    --ignore-fit                          Submit a job that the planner expects not to fit.
    --env NAME=VALUE, --storage NAME      As for xpk. Each can be repeated.
    --tpu-type, --device-type, --num-slices, --num-nodes
                                          In place of compile_topology and compile_topology_num_slices.
    --project, --zone, --priority, --namespace, --workload, --max-restarts, --termination-grace-period-seconds,
    --output-manifest-file                As for xpk. Its other options can follow a lone --.

    --slurm                               Write a batch script and give it to sbatch. --dry-run prints the script.
    --time, --partition, --account, --qos, --reservation
                                          As for sbatch, whose other options can follow a lone --.
    --tasks-per-node N                    With hardware=cpu, or to have a task for each GPU.

    Example:
      python -m maxtext.launch base.yml run_name=first model_name=llama3.1-8b compile_topology=v6e-256 \\
        per_device_batch_size=2 base_output_directory=gs://my-bucket/runs --cluster mine --docker-image my/image:1
    """
    options = _options([str(word) for word in argv[1:]])
    _prepared(*given_by([None, *options["settings"]]), options)()


def submit_all(jobs: Sequence[Settings], beside: Path, words: list[str]) -> dict[str, str]:
    """For a sweep: `words` are this command's options. All are checked first. Gives the refusals, by run_name."""
    options = _options(words)
    if options["settings"] or options["--workload"] or options["--output-manifest-file"]:
        raise InputError(
            "Settings come before --launch, and each run has its own --workload and manifest. Remove them."
        )
    refusals = {}
    for name, submit in {given["run_name"].value: _prepared(given, beside, options) for given in jobs}.items():
        try:
            submit()
        except RunError as error:  # As for a run that is still in the queue.
            refusals[name] = str(error)
    return refusals


def _prepared(given: Settings, beside: Path, options: dict[str, Any]) -> Callable[[], None]:
    """Makes every check, and gives the function that submits the job."""
    config, on_slurm = trainable(announced(given, beside, ())), options["slurm"]
    on_cpus = on_slurm and config.hardware == "cpu" and not (config.compile_topology or options["device_type"])
    target = None if on_cpus else machines(config, options["device_type"], options["count"], for_xpk=not on_slurm)
    if on_slurm:
        shape, words = slurm.shape(target, options["count"], options["tasks"]), workload.packed(config, given, beside)
        if config.skip_jax_distributed_system and shape.nodes * shape.tasks > 1:
            raise InputError("skip_jax_distributed_system=true keeps the tasks from joining. Remove it.")
    else:
        assert target
        workload.check_outputs(config, mounts=bool(options["--storage"]))
        words = [workload.command(config, given, beside, target.topology.chip.platform == "gpu")]
    step_seconds = _check_fit(config, target, options["ignore_fit"]) if target else 0
    for mistake in mistakes.likely(config, given, in_pod=not on_slurm):
        warn(mistake)
    _check_data(config, target.topology.devices * target.slices if target else shape.nodes * shape.tasks, options)

    derived = {
        "--workload": workload.name_of(config.run_name),
        "--max-restarts": str(RESTARTS if config.enable_checkpointing else 0),  # Without, it would start from step 0.
        "--termination-grace-period-seconds": str(GRACE_SECONDS + math.ceil(2 * step_seconds)),
    }
    chosen = derived | {name: options[name] for name in (*PASSED_ON, *slurm.OPTIONS) if options[name]}
    if on_slurm:
        script = slurm.script(config, shape, words, chosen, options["--env"])
        if options["more"]:
            note(f"sbatch also gets {shlex.join(options['more'])}")
        return (
            partial(print, script, end="")
            if options["dry_run"]
            else partial(slurm.submit, config, script, options["more"])
        )
    assert target
    pairs = [*chosen.items(), *((name, value) for name in ("--env", "--storage") for value in options[name])]
    arguments = ["xpk", "workload", "create", *target.arguments, *(word for pair in pairs for word in pair)]
    return partial(_to_xpk, [*arguments, *options["more"], "--command", *words], options["dry_run"])


def _to_xpk(arguments: list[str], dry_run: bool) -> None:
    if dry_run:
        print(json.dumps(arguments))
    elif not shutil.which("xpk"):
        raise InputError("xpk is not on the PATH. It pins many packages, so install it apart: pipx install xpk")
    elif code := subprocess.run(arguments).returncode:
        raise RunError(f"xpk ended with the code {code}. Its own message is above.")


def _check_fit(config: Config, target: Machines, ignored: bool) -> float:
    """Shows the cost. Returns the seconds of a step."""
    shape, chip = shape_of(model_spec(config)), target.topology.chip
    config = sized(config, devices := target.topology.devices * target.slices)
    for _, size in stages(config, devices)[:-1]:  # Each size of a ramp-up must suit the mesh.
        plan(at_batch_size(config, size), shape, target.topology, target.slices)
    found = plan(config, shape, target.topology, target.slices)
    memory = f"about {found.peak_bytes / GIB:.1f} of the {chip.memory_gib:g} GiB of a device"
    usual = Memory(**asdict(found.analysis.memory_breakdown)).with_margin_gb * 1e9 <= found.job.capacity_bytes
    if usual and not found.analysis.feasible:
        warn(f"the job needs {memory}, and a TPU's figure is less sure. Ask train_compile whether it fits.")
    elif not found.analysis.feasible and not ignored:
        raise RunError(
            f"The job does not fit, or not surely: it needs {memory}. plan --search finds settings that do. "
            "If train_compile says that it fits, add --ignore-fit."
        )
    cost = f"{found.days:.3g} days, {found.chip_hours:,.0f} chip-hours, give or take {found.spread:.0%}"
    note(f"run {config.run_name} on {found.layout}: {memory}, {cost}")
    if waste := mistakes.of_checkpoints(found):
        warn(waste)
    return found.analysis.throughput.step_time_s


def _check_data(config: Config, devices: int, options: dict[str, Any]) -> None:
    """Whether it lasts. Text in a bucket would have to be read whole, and a dry run asks no store."""
    if config.dataset_type == "synthetic":
        return
    cheap = config.dataset_type == "olmo_grain" and not options["dry_run"]
    try:
        if mistakes.reads_remotely(config) and not cheap:
            raise InputError("it is not on this machine.")
        from maxtext.previewing.preview import Preview

        fresh = config.model_copy(update={"run_name": "", "load_full_state_path": ""})
        if shortfall := Preview(fresh, devices).summary().shortfall:
            warn(shortfall)
    except CommandError as error:
        note(f"whether the data lasts was not checked, and inspect_data tells: {error}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(
            f"{brief(re.sub(r'=[^ ]*', '=...', message))}. Other options for xpk or sbatch follow a lone --."
        )  # A value can be a secret.


def _options(words: list[str]) -> dict[str, Any]:
    words, more = (words[: words.index("--")], words[words.index("--") + 1 :]) if "--" in words else (words, [])
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--ignore-fit", action="store_true")
    parser.add_argument("--tpu-type", "--device-type", dest="device_type")
    parser.add_argument("--num-slices", "--num-nodes", dest="count", type=int)
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("--tasks-per-node", dest="tasks", type=int)
    for name in dict.fromkeys((*PASSED_ON, *slurm.OPTIONS)):
        parser.add_argument(name, dest=name, required=name in PASSED_ON[:2] and "--slurm" not in words)
    for name in ("--env", "--storage"):
        parser.add_argument(name, dest=name, action="append", default=[])
    options = vars(parser.parse_intermixed_args(words))

    own = (*slurm.OPTIONS, *slurm.DERIVED) if options["slurm"] else (*PASSED_ON, "--storage")
    others = [name for name in (*PASSED_ON, *slurm.OPTIONS, "--storage") if options[name] and name not in own]
    for name in others + ["--tasks-per-node"] * (options["tasks"] is not None and not options["slurm"]):
        raise InputError(f"{name} is {'not' if options['slurm'] else 'only'} for --slurm. Remove it.")
    for pair in options["--env"]:
        workload.check_variable(pair)
    for name in (*PASSED_ON, *slurm.OPTIONS):  # XPK pastes these into shell commands and YAML.
        if options[name] is not None and not re.fullmatch(
            r"[\w./~][\w./:@+~,-]*" if options["slurm"] else r"[\w./~][\w./:@+~-]*", options[name], re.ASCII
        ):
            raise InputError(f"{name} can have only letters, digits and . / : @ + _ -, and must not be empty.")
        if options[name] and name.endswith(("restarts", "seconds", "finished")) and not options[name].isdecimal():
            raise InputError(f"{name} must be a whole number.")
    if any(not re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in options["--storage"]):
        raise InputError("--storage takes the name under which xpk attached it.")
    for name in ("--workload", "--cluster"):
        if options[name] and not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", options[name]):
            raise InputError(f"{name} must be up to 40 small letters, digits and dashes, starting with a letter.")
    if ours := [
        word.partition("=")[0]
        for word in more
        if f"{word}=".startswith(slurm.NOT_PASSED_ON if options["slurm"] else NOT_PASSED_ON)
    ]:
        raise InputError(f"{ours[0]} cannot follow --, as launch checks or derives it. See --help.")
    return options | {"more": more}


if __name__ == "__main__":
    run(main, sys.argv)
