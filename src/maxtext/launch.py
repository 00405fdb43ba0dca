"""`python -m maxtext.launch`."""

import argparse
import json
import math
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from maxtext.command import run
from maxtext.configs.budget import at_batch_size, sized
from maxtext.configs.derived import stages
from maxtext.configs.files import Settings
from maxtext.configs.pyconfig import announced, given_by
from maxtext.configs.schema import Config
from maxtext.errors import InputError, RunError, brief, note
from maxtext.launching import workload
from maxtext.launching.machines import Machines, machines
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
RESTARTS, GRACE_SECONDS = 20, 300


def main(argv: Sequence[Any]) -> None:
    """Checks a job and its fit, and submits it to GKE with xpk, which must be on the PATH.

    --cluster NAME, --docker-image IMAGE  Both are needed. The image has this package, as the Dockerfile builds it.
    --dry-run                             Print xpk's arguments as a JSON list, and submit nothing.
    --ignore-fit                          Submit a job that the planner expects not to fit.
    --env NAME=VALUE, --storage NAME      As for xpk. Each can be repeated.
    --tpu-type, --device-type, --num-slices, --num-nodes
                                          In place of compile_topology and compile_topology_num_slices.
    --project, --zone, --priority, --namespace, --workload, --max-restarts, --termination-grace-period-seconds,
    --output-manifest-file                As for xpk. Its other options can follow a lone --.

    Example:
      python -m maxtext.launch base.yml run_name=first model_name=llama3.1-8b compile_topology=v6e-256 \\
        per_device_batch_size=2 base_output_directory=gs://my-bucket/runs --cluster mine --docker-image my/image:1
    """
    options = _options([str(word) for word in argv[1:]])
    _submit(_arguments(*given_by([None, *options["settings"]]), options), options["dry_run"])


def submit_all(jobs: Sequence[Settings], beside: Path, words: list[str]) -> dict[str, str]:
    """For a sweep: `words` are this command's options. All are checked first. Gives xpk's refusals, by run_name."""
    options = _options(words)
    if options["settings"] or options["--workload"] or options["--output-manifest-file"]:
        raise InputError(
            "Settings come before --launch, and each run has its own --workload and manifest. Remove them."
        )
    refusals = {}
    for name, arguments in {given["run_name"].value: _arguments(given, beside, options) for given in jobs}.items():
        try:
            _submit(arguments, options["dry_run"])
        except RunError as error:  # As for a run that is still in the queue.
            refusals[name] = str(error)
    return refusals


def _arguments(given: Settings, beside: Path, options: dict[str, Any]) -> list[str]:
    """Those of xpk, for a job that has passed the checks."""
    config = trainable(announced(given, beside, ()))
    target = machines(config, options["device_type"], options["count"])
    workload.check_outputs(config, mounts=bool(options["--storage"]))
    command = workload.command(config, given, beside, target.topology.chip.platform == "gpu")
    step_seconds = _check_fit(config, target, options["ignore_fit"])

    derived = {
        "--workload": workload.name_of(config.run_name),
        "--max-restarts": str(RESTARTS if config.enable_checkpointing else 0),  # Without, it would start from step 0.
        "--termination-grace-period-seconds": str(GRACE_SECONDS + math.ceil(2 * step_seconds)),
    }
    pairs = [*(derived | {name: options[name] for name in PASSED_ON if options[name]}).items()]
    pairs += [(name, value) for name in ("--env", "--storage") for value in options[name]]
    arguments = ["xpk", "workload", "create", *target.arguments, *(word for pair in pairs for word in pair)]
    return [*arguments, *options["more"], "--command", command]


def _submit(arguments: list[str], dry_run: bool) -> None:
    if dry_run:
        print(json.dumps(arguments))
    elif not shutil.which("xpk"):
        raise InputError("xpk is not on the PATH. It pins many packages, so install it apart: pipx install xpk")
    elif code := subprocess.run(arguments).returncode:
        raise RunError(f"xpk ended with the code {code}. Its own message is above.")


def _check_fit(config: Config, target: Machines, ignored: bool) -> float:
    """Returns the seconds of a step."""
    shape, chip = shape_of(model_spec(config)), target.topology.chip
    config = sized(config, devices := target.topology.devices * target.slices)
    for _, size in stages(config, devices)[:-1]:  # Each size of a ramp-up must suit the mesh.
        plan(at_batch_size(config, size), shape, target.topology, target.slices)
    found = plan(config, shape, target.topology, target.slices)
    memory = f"about {found.peak_bytes / GIB:.1f} of the {chip.memory_gib:g} GiB of a device"
    if not found.analysis.feasible and not ignored:
        raise RunError(
            f"The job does not fit, or not surely: it needs {memory}. plan --search finds settings that do. "
            "If train_compile says that it fits, add --ignore-fit."
        )
    note(
        f"run {config.run_name} on {found.layout}: {memory}, {found.days:.3g} days, {found.chip_hours:,.0f} chip-hours"
    )
    return found.analysis.throughput.step_time_s


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(
            f"{brief(re.sub(r'=[^ ]*', '=...', message))}. xpk's other options follow a lone --."
        )  # A value can be a secret.


def _options(words: list[str]) -> dict[str, Any]:
    words, more = (words[: words.index("--")], words[words.index("--") + 1 :]) if "--" in words else (words, [])
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--ignore-fit", action="store_true")
    parser.add_argument("--tpu-type", "--device-type", dest="device_type")
    parser.add_argument("--num-slices", "--num-nodes", dest="count", type=int)
    for name in PASSED_ON:
        parser.add_argument(name, dest=name, required=name in PASSED_ON[:2])
    for name in ("--env", "--storage"):
        parser.add_argument(name, dest=name, action="append", default=[])
    options = vars(parser.parse_intermixed_args(words))

    for pair in options["--env"]:
        workload.check_variable(pair)
    for name in PASSED_ON:  # XPK pastes these into shell commands and YAML.
        if options[name] is not None and not re.fullmatch(r"[\w./~][\w./:@+~-]*", options[name], re.ASCII):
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
        if word.startswith(("--env", "--comm", "--num-", "--tpu", "--devi", "--workl"))
    ]:
        raise InputError(f"{ours[0]} cannot follow --, as launch checks or derives it. See --help.")
    return options | {"more": more}


if __name__ == "__main__":
    run(main, sys.argv)
