"""`python -m maxtext.inspect_data`."""

import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from maxtext.checkpoint import record
from maxtext.command import run
from maxtext.configs.files import user_path
from maxtext.configs.pyconfig import initialize
from maxtext.configs.schema import Config
from maxtext.errors import InputError, warn
from maxtext.specs.hardware import topology
from maxtext.storage.outputs import check_json_report, write_report


def main(argv: Sequence[Any]) -> None:
    """Shows what a job would read: each source's size, share and epochs, the padding, and where the data runs out.

    It needs no model and no accelerator. The batch is that of compile_topology, or of the run's checkpoints, or else of
    one device. inspect_step=N prints the batch of step N as text. Given the run's run_name, it starts near that step.

    Example:
      python -m maxtext.inspect_data base.yml dataset_type=grain grain_file_type=jsonl tokenizer_type=bytes \\
        'grain_train_files=web/*,0.7;code/*,0.3' mixture_unit=tokens steps=400 report_file=data.json
    """
    config = initialize(argv)
    if config.dataset_type == "synthetic":
        raise InputError("dataset_type=synthetic is one batch of random tokens. Set dataset_type, and name its files.")
    check_json_report("inspect_data", config.report_file)

    from maxtext.continuing import tokenization
    from maxtext.data import forecast
    from maxtext.tools.inspect_data import display
    from maxtext.tools.inspect_data.preview import Preview

    tokenization.check_training(config, record.starting_point(config))
    preview = Preview(config, _devices(config))
    summary = preview.summary()
    print(display.summary(preview, summary))
    if problem := forecast.mostly_lost(preview.supplies, summary.sizes):
        warn(f"train refuses this data. {problem}")
    if summary.shortfall:
        warn(summary.shortfall)
    if config.report_file:
        write_report(user_path(config.report_file), json.dumps(display.as_json(preview, summary), indent=2) + "\n")
    if config.inspect_step is not None:
        print(display.batch(preview, config.inspect_step, preview.batch(config.inspect_step)), flush=True)


def _devices(config: Config) -> int | None:
    """None if nothing says."""
    if config.compile_topology:
        slices = max(config.compile_topology_num_slices, 1)
        return topology(config.compile_topology, slices).devices * slices
    flag = re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    count = os.environ.get("JAX_NUM_CPU_DEVICES", "") or (flag[1] if flag else "")
    return int(count) if count.isdecimal() and int(count) > 1 else None


if __name__ == "__main__":
    run(main, sys.argv)
