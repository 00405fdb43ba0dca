"""`python -m maxtext.check`. It checks the settings before it imports JAX, so that a mistake shows at once."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.command import run
from maxtext.configs.pyconfig import initialize
from maxtext.errors import note
from maxtext.runtime import allocator, per_gpu
from maxtext.storage.outputs import check_writable
from maxtext.trainers.pre_train.train import trainable

UNUSED = ("compile_topology", "compiled_trainstep_file", "load_parameters_path", "load_full_state_path", "metrics_file")


def main(argv: Sequence[Any]) -> None:
    """Tries a job on this machine's own devices, and keeps nothing. Start it as you would train, on every host.

    It compares each kernel that the job uses with a float32 reference, forward and backward, tries the collectives
    and the run's store, and then times some steps from random weights. A failure names the setting that avoids it.

    Example:
      python -m maxtext.check base.yml model_name=qwen3-0.6b max_target_length=2048 per_device_batch_size=1 \\
        report_file=check.json
    """
    allocator.use_huge_pages()
    config = trainable(initialize(argv))
    check_writable("report_file", config.report_file)
    if per_gpu.took_over("check", argv[1:], config.hardware):
        return
    if unused := [key for key in UNUSED if getattr(config, key)]:
        note(f"without effect here: {', '.join(unused)} (check starts from random weights, on the devices here)")

    from maxtext.tools.check.job_check import check_job

    check_job(config)


if __name__ == "__main__":
    run(main, sys.argv)
