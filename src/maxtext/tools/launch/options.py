"""The options of `launch`, read and checked."""

import argparse
import re
from typing import Any, NoReturn

from maxtext.errors import InputError, brief
from maxtext.tools.launch import slurm, workload

Options = dict[str, Any]  # Those that are passed on keep their dashes.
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
ONLY_FOR_SLURM = ("--setup", "--container-image", "--container-mounts", "--ignore-missing")
NOT_PASSED_ON = ("--env", "--comm", "--num-", "--tpu", "--devi", "--workl")
VALUED = tuple(dict.fromkeys((*PASSED_ON, *slurm.OPTIONS)))  # For xpk or sbatch, with one value each.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        without_values = re.sub(r"=[^ ]*", "=...", message)  # A value can be a secret.
        raise InputError(f"{brief(without_values)}. Other options for xpk or sbatch follow a lone --.")


def parse(words: list[str]) -> Options:
    words, more = (words[: words.index("--")], words[words.index("--") + 1 :]) if "--" in words else (words, [])
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--ignore-fit", action="store_true")
    parser.add_argument("--tpu-type", "--device-type", dest="device_type")
    parser.add_argument("--num-slices", "--num-nodes", dest="count", type=int)
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("--tasks-per-node", dest="tasks", type=int)
    for name in VALUED:
        parser.add_argument(name, dest=name, required=name in PASSED_ON[:2] and "--slurm" not in words)
    parser.add_argument("--ignore-missing", dest="--ignore-missing", action="store_true")
    parser.add_argument("--container-image", dest="--container-image")
    for name in ("--env", "--storage", "--setup", "--container-mounts"):
        parser.add_argument(name, dest=name, action="append", default=[])
    options = vars(parser.parse_intermixed_args(words)) | {"more": more}
    _check_scheduler(options)
    _check_values(options)
    return options


def _check_scheduler(options: Options) -> None:
    """Refuses what is for the other scheduler, and what must not follow the lone --."""
    on_slurm = options["slurm"]
    own = (*slurm.OPTIONS, *slurm.DERIVED, *ONLY_FOR_SLURM) if on_slurm else (*PASSED_ON, "--storage")
    others = [name for name in (*VALUED, "--storage", *ONLY_FOR_SLURM) if options[name] and name not in own]
    for name in others + ["--tasks-per-node"] * (options["tasks"] is not None and not on_slurm):
        raise InputError(f"{name} is {'not' if on_slurm else 'only'} for --slurm. Remove it.")
    for word in options["more"]:
        if f"{word}=".startswith(slurm.NOT_PASSED_ON if on_slurm else NOT_PASSED_ON):
            raise InputError(f"{word.partition('=')[0]} cannot follow --, as launch checks or derives it. See --help.")


def _check_values(options: Options) -> None:
    """XPK pastes them into shell commands and YAML."""
    for pair in options["--env"]:
        workload.check_variable(pair)
    for line in options["--setup"]:
        workload.check_no_secret("--setup", line)
        for name in re.findall(r"(\w+)=[\"']?[^\s\"'$`]", line):
            if workload.SECRET.search(name):
                raise InputError(f"--setup would put {name} in the batch script. Read it from a file: {name}=$(<PATH).")
    if (image := options["--container-image"]) is not None and not re.fullmatch(r"[\w./][\w./:@#+~-]*", image):
        raise InputError("--container-image takes an image's name or file, of letters, digits and . / : @ # + _ -.")
    if options["--container-mounts"] and not image:
        raise InputError("--container-mounts needs --container-image. Add that, or remove it.")
    plain = r"[\w./~][\w./:@+~,-]*" if options["slurm"] else r"[\w./~][\w./:@+~-]*"
    for name in VALUED:
        if options[name] is not None and not re.fullmatch(plain, options[name], re.ASCII):
            raise InputError(f"{name} can have only letters, digits and . / : @ + _ -, and must not be empty.")
        if options[name] and name.endswith(("restarts", "seconds", "finished")) and not options[name].isdecimal():
            raise InputError(f"{name} must be a whole number.")
    if any(not re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in options["--storage"]):
        raise InputError("--storage takes the name under which xpk attached it.")
    for name in ("--workload", "--cluster"):
        if options[name] and not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", options[name]):
            raise InputError(f"{name} must be up to 40 small letters, digits and dashes, starting with a letter.")
