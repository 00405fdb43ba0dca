"""The arguments of `maxtext inspect_data`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import settings_of
from maxtext.command import run
from maxtext.configs.pyconfig import initialize
from maxtext.tools.inspect_data.command import inspect_data


def main(argv: Sequence[Any]) -> None:
    """Shows what a job would read: each source's size, share and epochs, the padding, and where the data runs out.

    It needs no model and no accelerator. The batch is that of compile_topology, or of the run's checkpoints, or else of
    one device. inspect_step=N prints the batch of step N as text. Given the run's run_name, it starts near that step.

    Example:
      python -m maxtext.inspect_data base.yml dataset_type=grain grain_file_type=jsonl tokenizer_type=bytes \\
        'grain_train_files=web/*,0.7;code/*,0.3' mixture_unit=tokens steps=400 report_file=data.json
    """
    inspect_data(initialize(settings_of("inspect_data", main, argv)))


if __name__ == "__main__":
    run(main, sys.argv)
