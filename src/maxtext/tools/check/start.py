"""Starts `check`. It checks the settings before it imports JAX, so that a mistake shows at once."""

from collections.abc import Sequence
from typing import Any

from maxtext.configs.pyconfig import initialize
from maxtext.errors import note
from maxtext.runtime import allocator, per_gpu
from maxtext.storage.outputs import check_writable
from maxtext.trainers.pre_train.train import trainable

LOADING = ("load_parameters_path", "load_optimizer_state", "load_full_state_path")
UNUSED = ("compile_topology", "compiled_trainstep_file", *LOADING, "metrics_file")


def check(argv: Sequence[Any]) -> None:
    """Checks the job here, or starts a process for each GPU that does."""
    allocator.use_huge_pages()
    config = trainable(initialize(argv))
    check_writable("report_file", config.report_file)
    if per_gpu.ran_in_child_processes("check", argv[1:], config.hardware):
        return
    if unused := [key for key in UNUSED if getattr(config, key)]:
        note(f"without effect here: {', '.join(unused)} (check starts from random weights, on the devices here)")

    from maxtext.tools.check.job_check import check_job

    check_job(config)
