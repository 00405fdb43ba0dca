"""Starts JAX on a machine's NVIDIA GPUs: with the memory that was planned for, and never on its CPUs by accident."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import jax

from maxtext.errors import brief, note
from maxtext.runtime import peers
from maxtext.specs.hardware import GPU_SHARE, SHARE_VARIABLES

OLDEST_DRIVER = 580  # For CUDA 13, which the cuda extra installs.
DRIVER_VERSION = Path("/proc/driver/nvidia/version")
SPLITTING_THE_POOL = {"XLA_PYTHON_CLIENT_PREALLOCATE": ("false", "0"), "XLA_PYTHON_CLIENT_ALLOCATOR": ("cuda_async",)}


def expected(hardware: str) -> bool:
    """Returns whether a GPU is here, and the user has not asked for another device."""
    platforms = (jax.config.jax_platforms or "cuda").split(",")
    # CUDA reads the list up to its first entry that is no index or UUID, such as -1.
    visible = re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    wanted = hardware.startswith(("auto", "gpu")) and platforms[0] in ("cuda", "gpu")
    return bool(wanted and visible and glob.glob("/dev/nvidia[0-9]*"))


def set_memory_fraction() -> None:
    """Sets the share of GPU memory that the planner assumes, before JAX starts and takes its default of 75%."""
    if not any(os.environ.get(name) for name in SHARE_VARIABLES):
        os.environ[SHARE_VARIABLES[0]] = str(GPU_SHARE)


def keep_one_pool(several_processes: bool) -> None:
    """Unsets the variables that would give collectives a memory pool of their own, before JAX starts on several GPUs.

    That pool is limited to what JAX's share leaves over, and XLA puts a step's temporaries in it with their buffers.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not several_processes and len(visible.split(",") if visible else glob.glob("/dev/nvidia[0-9]*")) < 2:
        return
    for name, values in SPLITTING_THE_POOL.items():
        if os.environ.get(name, "").lower() in values:
            note(
                f"without effect here: {name}={os.environ.pop(name)} (on several GPUs, the step would run out of "
                f"memory). To take less of each GPU, lower {SHARE_VARIABLES[0]}"
            )


def offered_bytes(devices: Sequence[jax.Device]) -> int | None:
    """Returns the least memory that JAX can allocate on any of these GPUs, if it says. Every host must call this."""
    if devices[0].platform != "gpu":
        return None
    local = [device.memory_stats() for device in devices if device.process_index == jax.process_index()]
    limits = [stats["bytes_limit"] for stats in local if stats and stats.get("bytes_limit")]
    return min(peers.gather(min(limits, default=None)), default=None)


def why_unusable(complaint: str) -> str:
    """Returns why JAX cannot use the GPU and how to fix that, given JAX's own error."""
    if not any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        return f"its CUDA plugin is missing. Install the cuda extra: pip install 'jax[cuda13]=={jax.__version__}'."
    driver = re.search(r"(\d{3,})\.[\d.]+", DRIVER_VERSION.read_text()) if DRIVER_VERSION.exists() else None
    if driver and int(driver[1]) < OLDEST_DRIVER and find_spec("jax_cuda13_plugin"):
        return f"the cuda extra needs NVIDIA's driver {OLDEST_DRIVER} or newer, and this is {driver[0]}. Upgrade it."
    return f"{brief(complaint, 300)} Check that nvidia-smi lists a free GPU and a driver of {OLDEST_DRIVER} or newer."


@contextmanager
def plugin_failures() -> Iterator[list[str]]:
    """Collects why JAX's CUDA plugin fails to load. JAX would log a traceback, and go on without it."""
    logger, reasons = logging.getLogger("jax._src.xla_bridge"), []

    def keep_record(record: logging.LogRecord) -> bool:
        if record.exc_info and "cuda" in record.getMessage():
            reasons.append(str(record.exc_info[1]))
            return False
        return "NVIDIA GPU may be present" not in record.getMessage()

    logger.addFilter(keep_record)
    try:
        yield reasons
    finally:
        logger.removeFilter(keep_record)
