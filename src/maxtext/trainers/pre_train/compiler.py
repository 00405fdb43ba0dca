"""Chooses XLA's options for a job, and turns the compiler's refusals into short errors."""

import os
import re
from typing import Any

import jax

from maxtext.configs.schema import Config
from maxtext.errors import InputError, RunError, brief
from maxtext.runtime import determinism
from maxtext.specs.hardware import Chip
from maxtext.specs.kernels import Tuning


def options(
    chip: Chip | None, tuning: Tuning, given: str, merges: bool = False, deterministic: bool = True
) -> dict[str, Any]:
    """Returns our XLA flags for the chip, less those that the environment sets, overridden by the `given` ones.

    `merges` says that the step overlaps a transfer of streaming DiLoCo with its own work.
    """
    variables = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    defaults = dict(chip.flags) if chip else {}
    if chip and chip.large_vmem_kib and tuning.splash and tuning.splash.multiple > 1024:
        defaults["xla_tpu_scoped_vmem_limit_kib"] = str(chip.large_vmem_kib)
    if merges and tuning.platform == "gpu":  # DiLoCo's transfer stays open while the layers make their own.
        defaults["xla_gpu_experimental_parallel_collective_overlap_limit"] = "4"
    if tuning.platform == "gpu":
        # Merging the query, key and value matmuls costs copies of their weights, results and gradients.
        defaults["xla_gpu_dot_merger_threshold_mb"] = "0"
    if tuning.platform == "gpu" and jax.__version_info__ >= (0, 12, 1):
        # A scan's stacks need no zeros first.
        defaults["xla_gpu_enable_dus_accumulator_zero_init_elimination"] = "true"
        # The gradients of all layers' norms are then summed over devices once, after the scan.
        defaults["xla_while_loop_all_reduce_dus_code_motion_max_size_bytes"] = str(2**20)
    if tuning.platform == "gpu" and deterministic:
        defaults |= determinism.FLAGS
    elif tuning.platform == "gpu" and jax.default_backend() != "gpu":
        # With no GPU to time them on, each fusion's variants would be compiled only for the default to win.
        defaults["xla_gpu_experimental_enable_fusion_autotuner"] = "false"
    if tuning.platform == "cpu":  # Nearly all of a step is in matmul libraries. Higher levels only compile for longer.
        defaults["xla_backend_optimization_level"] = "1"
        # The default order holds buffers for longer so that operations can overlap, but the cores are already busy.
        defaults["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if tuning.cores > 1:  # By default the process aborts when one core has waited 40 seconds for another.
        defaults |= {f"xla_cpu_collective_call_{name}_seconds": "86400" for name in ("warn_stuck", "terminate_timeout")}
    flags = {name: value for name, value in defaults.items() if name not in _flags(variables)} | _flags(given)
    return {name: _typed(value) for name, value in flags.items()}


def check_file(config: Config, platform: str) -> None:
    """Refuses a `compiled_trainstep_file` that would be slower than the step that `train` compiles."""
    described = platform == "gpu" and jax.default_backend() != "gpu"
    if described and config.compiled_trainstep_file and not config.deterministic:
        raise InputError(
            "compiled_trainstep_file: deterministic=false chooses kernels by timing them, which needs the GPUs. "
            "Remove one of the two, or run this there with hardware=gpu and no compile_topology."
        )


def compiled(lowered: jax.stages.Lowered, options: dict[str, Any], given: str) -> jax.stages.Compiled:
    """Compiles with these options. A refusal of a `given` flag or of a kernel's tiles becomes a short error."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if any(name in str(error) for name in _flags(given)):
            raise InputError(f"compile_xla_flags: {brief(error)} Correct or remove it.") from error
        if "vmem" in str(error).lower() and "RESOURCE_EXHAUSTED" in str(error):
            raise RunError(
                f"A kernel's tiles overflow on-chip memory. Lower the sa_block_ keys. {brief(error)}"
            ) from error
        raise


def _flags(text: str) -> dict[str, str]:
    """Returns the value of each --flag in a string of them."""
    return dict(re.findall(r"--(\w+)=?(\S*)", text))


def _typed(text: str) -> bool | int | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return int(text) if text.isdecimal() else text
