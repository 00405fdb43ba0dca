"""Sets up this process: its devices, its memory allocator and its compilation cache."""

import ctypes
import glob
import os
import platform

import jax

from maxtext.configs.files import user_path
from maxtext.configs.schema import Run
from maxtext.errors import InputError, accessing, brief

# Without these, libtpu asks a cloud metadata server what machine it is on, and allows one process at a time.
OFFLINE_LIBTPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def start(config: Run) -> list[jax.Device]:
    """Returns the devices to run on."""
    if config.hardware != "gpu_multiprocess":
        _require_one_host()
    elif not jax.distributed.is_initialized():
        _join_processes()
    use_cache(config.jax_cache_dir)
    if not has_tpu():
        keep_libtpu_offline()
    if config.hardware == "cpu" and not jax.config.jax_platforms:
        jax.config.update("jax_platforms", "cpu")  # Otherwise JAX would claim the accelerators as well.
    try:
        devices = jax.devices(None if config.hardware == "auto" else config.hardware.removesuffix("_multiprocess"))
    except RuntimeError as error:
        raise InputError(
            f"hardware={config.hardware}: JAX finds no such device ({brief(error)}). "
            "Install the tpu or cuda extra, or set hardware=cpu."
        ) from error
    if devices[0].platform == "cpu":
        _keep_freed_memory()
    return devices


def has_tpu() -> bool:
    """Whether a TPU driver's device files are here. Asking JAX would load libtpu."""
    return bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))


def keep_libtpu_offline() -> None:
    for variable, value in OFFLINE_LIBTPU.items():
        os.environ.setdefault(variable, value)


def _join_processes() -> None:
    if not {"SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"} & os.environ.keys():
        raise InputError("hardware=gpu_multiprocess needs one process a GPU. Start them with srun or mpirun.")
    jax.distributed.initialize()


def _require_one_host() -> None:
    hosts = {
        "TPU_WORKER_HOSTNAMES": str(os.environ.get("TPU_WORKER_HOSTNAMES", "").count(",") + 1),
        **{name: os.environ.get(name, "1") for name in ("MEGASCALE_NUM_SLICES", "NNODES", "SLURM_STEP_NUM_TASKS")},
    }
    for variable, count in hosts.items():
        if count not in ("", "1"):
            raise InputError(f"{variable} describes a job of {count} processes. Training runs on one host only.")


def use_cache(folder: str) -> None:
    path = user_path(folder).absolute()
    if folder:
        with accessing(f"jax_cache_dir={folder}"):
            path.mkdir(parents=True, exist_ok=True)
    setting = str(path) if folder else None
    if setting != jax.config.jax_compilation_cache_dir:
        from jax.experimental.compilation_cache import compilation_cache

        jax.config.update("jax_compilation_cache_dir", setting)
        compilation_cache.reset_cache()  # JAX reads the setting once, and an earlier run may have used another.


def _keep_freed_memory() -> None:
    """XLA allocates its scratch memory anew on every step. By default glibc unmaps it, and each page faults again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
