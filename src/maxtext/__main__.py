"""`maxtext NAME ...`, which is the same as `python -m maxtext.NAME ...`."""

import runpy
import sys
from collections.abc import Sequence
from importlib import metadata

from maxtext.arguments import Parser
from maxtext.command import run
from maxtext.errors import InputError, RunError, suggestion

DISTRIBUTION = "maxtext-pretrain"
COMMANDS = {
    "train": "train a model, or resume a run",
    "train_compile": "compile a job for a TPU or GPU cluster, and see whether it fits",
    "check": "try a job on the devices here: its kernels, collectives, store and speed",
    "plan": "predict a job's memory, speed and cost, or search for its best layout",
    "launch": "check a job, and submit it to GKE through XPK, or to Slurm",
    "control": "ask after a run, or ask it to save or stop",
    "inspect_data": "show what a job would read: each source's share and epochs, or a step's batch",
    "train_tokenizer": "train a tokenizer on a job's text, or add tokens to one",
    "prepare_data": "tokenize text into token files",
    "eval": "score weights, or each checkpoint of a run, on named sets and tasks",
    "harness": "run lm-evaluation-harness on a run's weights",
    "write_task": "write one of that harness's tasks as a file for eval_tasks",
    "sweep": "train every combination of some settings, and rank the results",
    "compare": "compare runs: their settings, who is ahead, and where they part",
    "explain": "replay a step of a run, and say why its loss spiked",
    "average": "write the mean of some checkpoints' weights",
    "grow": "write a model with more experts or layers that computes the same function",
    "export": "write a run's weights as a Hugging Face folder",
    "generate": "sample text from a model's weights",
}


def main() -> None:
    if len(sys.argv) > 1 and sys.argv[1] in COMMANDS:
        del sys.argv[0]
        runpy.run_module(f"maxtext.{sys.argv[0]}", run_name="__main__")
    else:
        run(_without_command, sys.argv, takes_config=False)


def _without_command(argv: Sequence[str]) -> None:
    """Trains language models with JAX, and plans, launches, evaluates and exports their runs."""
    parser = Parser("", _without_command, takes_config=False)
    parser.usage = "maxtext COMMAND [CONFIG.yml] [key=value ...]"
    commands = [f"  {command:<17}{summary}" for command, summary in COMMANDS.items()]
    parser.epilog = "\n".join(["commands:", *commands, "", "Example: maxtext train --help"])
    parser.add_argument("--version", action="store_true", help="print the installed version")
    if len(argv) > 1 and not argv[1].startswith("-"):
        raise InputError(f"{argv[1]} is not a command.{suggestion(argv[1], COMMANDS)} See maxtext --help.")
    if parser.parse(argv).version:
        print(f"{DISTRIBUTION} {_version()}")
    else:
        parser.print_help()


def _version() -> str:
    try:
        return metadata.version(DISTRIBUTION)
    except metadata.PackageNotFoundError as error:
        raise RunError(f"{DISTRIBUTION} is not installed, so it has no version. Run: pip install -e .") from error


if __name__ == "__main__":
    main()
