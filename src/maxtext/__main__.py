"""`maxtext NAME ...`, which is the same as `python -m maxtext.NAME ...`."""

import runpy
import sys

from maxtext.errors import suggestion
from maxtext.redaction import redacted, without_secrets

COMMANDS = {
    "train": "train a model, or resume a run",
    "train_compile": "compile a job for a TPU or GPU cluster, and see whether it fits",
    "check": "try a job on the devices here: its kernels, collectives, store and speed",
    "plan": "predict a job's memory, speed and cost, or search for its best layout",
    "launch": "check a job, and submit it to GKE through XPK, or to Slurm",
    "inspect_data": "show what a job would read: each source's share and epochs, or a step's batch",
    "prepare_data": "tokenize text into token files",
    "eval": "score weights, or each checkpoint of a run, on named sets and tasks",
    "harness": "run lm-evaluation-harness on a run's weights",
    "write_task": "write one of that harness's tasks as a file for eval_tasks",
    "sweep": "train every combination of some settings, and rank the results",
    "compare": "compare runs: their settings, who is ahead, and where they part",
    "average": "write the mean of some checkpoints' weights",
    "export": "write a run's weights as a Hugging Face folder",
    "generate": "sample text from a model's weights",
}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in COMMANDS:
        del sys.argv[0]
        runpy.run_module(f"maxtext.{name}", run_name="__main__")
    if name not in ("-h", "--help"):
        name = redacted(without_secrets([name], takes_config=False)[0])
        print(f"error: {name} is not a command.{suggestion(name, COMMANDS)} See maxtext --help.", file=sys.stderr)
        sys.exit(2)
    print("usage: maxtext COMMAND [CONFIG.yml] [key=value ...]\n")
    for command, summary in COMMANDS.items():
        print(f"  {command:<15}{summary}")
    print("\nExample: maxtext train --help")


if __name__ == "__main__":
    main()
