"""The `train_compile` command. It checks the settings before it imports JAX, so that a mistake shows at once."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import settings_of
from maxtext.command import run
from maxtext.configs.pyconfig import initialize
from maxtext.configs.schema import Config
from maxtext.errors import InputError, note
from maxtext.specs.groups import groups_of
from maxtext.specs.hardware import Topology, topology
from maxtext.specs.layout import layout
from maxtext.specs.model import model_spec
from maxtext.storage.outputs import check_writable


def main(argv: Sequence[Any]) -> None:
    """Compiles the step that train would run, for a cluster that need not exist, and says whether it fits.

    It needs Linux, and the tpu or cuda extra. It holds no weights, reads no data and contacts nothing.

    Example:
      python -m maxtext.train_compile base.yml model_name=llama3.1-8b max_target_length=8192 \\
        per_device_batch_size=1 compile_topology=v5p-8 compile_topology_num_slices=1 report_file=report.json
    """
    config = initialize(settings_of("train_compile", main, argv))
    groups_of(config, model_spec(config))
    target = _target(config)
    for key in ("report_file", "compiled_trainstep_file"):
        check_writable(key, getattr(config, key))

    from maxtext.trainers.pre_train.ahead_of_time import compile_and_report

    compile_and_report(config, target)


def _target(config: Config) -> Topology | None:
    """Returns the checked topology to compile for, or None for this machine's devices."""
    if not config.compile_topology:
        if config.hardware == "auto":
            raise InputError(
                "Set compile_topology, such as v5p-8 or h100-8, or hardware=cpu to compile for this machine."
            )
        return None
    slices = max(config.compile_topology_num_slices, 1)
    if config.num_slices not in (-1, slices):
        raise InputError(f"num_slices={config.num_slices} differs from compile_topology_num_slices. Remove it.")
    target = topology(config.compile_topology, slices)
    if not target.chip.compiler_name:
        raise InputError(
            f"compile_topology={config.compile_topology} can be planned for, but not compiled for. Use plan."
        )
    if config.hardware.removesuffix("_multiprocess") not in ("auto", target.chip.platform):
        note(f"without effect here: hardware (compile_topology={config.compile_topology} is the target)")
    layout(config, target.devices * slices, slices)
    return target


if __name__ == "__main__":
    run(main, sys.argv)
