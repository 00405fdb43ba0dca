"""The options of `launch`, and their checks."""

import re
from dataclasses import dataclass

from maxtext.errors import InputError
from maxtext.tools.launch import slurm, workload

XPK_OPTIONS = (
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
REQUIRED_FOR_XPK = ("--cluster", "--docker-image")
# After a lone --, options that start like this would undo what was planned and checked.
NOT_PASSED_ON = ("--env", "--comm", "--num-", "--tpu", "--devi", "--workl")
SCHEDULER_OPTIONS = tuple(dict.fromkeys((*XPK_OPTIONS, *slurm.OPTIONS)))  # For xpk or sbatch, with one value each.


@dataclass(frozen=True)
class LaunchOptions:
    """The options of `maxtext launch`. Making one raises an InputError for any that cannot be used."""

    settings: list[str]  # The config file and the key=value arguments.
    scheduler: dict[str, str]  # The SCHEDULER_OPTIONS that were given, by their names with dashes.
    passed_through: list[str]  # The words after a lone --.
    dry_run: bool
    ignore_fit: bool
    device_type: str | None
    count: int | None  # The number of slices or nodes.
    env: list[str]
    storage: list[str]
    slurm: bool
    tasks_per_node: int | None
    ignore_missing: bool
    setup: list[str]
    container_image: str | None
    container_mounts: list[str]

    def __post_init__(self) -> None:
        _check_scheduler(self)
        _check_values(self)


def _check_scheduler(options: LaunchOptions) -> None:
    """Refuses options that are for the other scheduler, and those that must not follow the lone --."""
    if options.slurm:
        misplaced = [name for name in options.scheduler if name not in slurm.OPTIONS + slurm.DERIVED]
        if options.storage:
            misplaced.append("--storage")
    else:
        if missing := [name for name in REQUIRED_FOR_XPK if name not in options.scheduler]:
            raise InputError(f"These arguments are required for GKE: {', '.join(missing)}. For Slurm, add --slurm.")
        only_for_slurm = {
            "--setup": options.setup,
            "--container-image": options.container_image,
            "--container-mounts": options.container_mounts,
            "--ignore-missing": options.ignore_missing,
            "--tasks-per-node": options.tasks_per_node is not None,
        }
        misplaced = [name for name in options.scheduler if name not in XPK_OPTIONS]
        misplaced += [name for name, given in only_for_slurm.items() if given]
    if misplaced:
        raise InputError(f"{misplaced[0]} is {'not' if options.slurm else 'only'} for --slurm. Remove it.")
    for word in options.passed_through:
        if f"{word}=".startswith(slurm.NOT_PASSED_ON if options.slurm else NOT_PASSED_ON):
            raise InputError(f"{word.partition('=')[0]} cannot follow --, as launch checks or derives it. See --help.")


def _check_values(options: LaunchOptions) -> None:
    """Refuses values that are unsafe in the shell commands and YAML into which XPK pastes them."""
    for pair in options.env:
        workload.check_variable(pair)
    for line in options.setup:
        workload.check_no_secret("--setup", line)
        for name in re.findall(r"(\w+)=[\"']?[^\s\"'$`]", line):
            if workload.SECRET.search(name):
                raise InputError(f"--setup would put {name} in the batch script. Read it from a file: {name}=$(<PATH).")
    if (image := options.container_image) is not None and not re.fullmatch(r"[\w./][\w./:@#+~-]*", image):
        raise InputError("--container-image takes an image's name or file, of letters, digits and . / : @ # + _ -.")
    if options.container_mounts and not image:
        raise InputError("--container-mounts needs --container-image. Add that, or remove it.")
    plain = r"[\w./~][\w./:@+~,-]*" if options.slurm else r"[\w./~][\w./:@+~-]*"
    for name, value in options.scheduler.items():
        if not re.fullmatch(plain, value, re.ASCII):
            raise InputError(f"{name} can have only letters, digits and . / : @ + _ -, and must not be empty.")
        if name.endswith(("restarts", "seconds", "finished")) and not value.isdecimal():
            raise InputError(f"{name} must be a whole number.")
    if any(not re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in options.storage):
        raise InputError("--storage takes the name under which xpk attached it.")
    for name in ("--workload", "--cluster"):
        if name in options.scheduler and not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", options.scheduler[name]):
            raise InputError(f"{name} must be up to 40 small letters, digits and dashes, starting with a letter.")
