"""Sets up this process: its peers, its devices, its memory allocator and its compilation cache."""

import os
import signal
import threading
from typing import Any

import jax

from maxtext.configs.files import user_path
from maxtext.configs.schema import Run
from maxtext.errors import InputError, accessing, brief, note, silent
from maxtext.parallel import allocator, cluster, gpus, peers
from maxtext.parallel.cluster import has_tpu
from maxtext.specs.hardware import gpu_share

# Without these, libtpu asks a cloud metadata server what machine it is on, and allows one process at a time.
OFFLINE_LIBTPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def start(config: Run) -> list[jax.Device]:
    """Returns the devices to run on."""
    gpus.take_planned_share()
    if not jax.distributed.is_initialized():
        _join(config)
    if not has_tpu():
        keep_libtpu_offline()
    if config.hardware == "cpu" and not jax.config.jax_platforms:
        jax.config.update("jax_platforms", "cpu")  # Otherwise JAX would claim the accelerators as well.
    devices = _devices(config.hardware)
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise InputError(
            f"These devices belong to {jax.process_count()} hosts, which have not joined. Remove "
            "skip_jax_distributed_system, or set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID."
        )
    if peers.several() and len({device.process_index for device in devices}) == 1:
        raise InputError(f"Each process sees only its own {devices[0].platform} devices, and would train alone.")
    if jax.process_index():
        silent.set()
    # On CPUs, a process that loads the step from the cache and one that compiles it wait for each other for ever.
    uncached = peers.several() and devices[0].platform == "cpu"
    if uncached and config.jax_cache_dir:
        note("without effect here: jax_cache_dir (not for several CPU processes)")
    use_cache("" if uncached else config.jax_cache_dir)
    if devices[0].platform == "cpu":
        allocator.keep_freed_memory()
    return devices


def keep_libtpu_offline() -> None:
    for variable, value in OFFLINE_LIBTPU.items():
        os.environ.setdefault(variable, value)


def _devices(hardware: str) -> list[jax.Device]:
    on_gpu = gpus.expected(hardware)
    if on_gpu:
        gpu_share()  # Refuses what JAX would fail on.
    with gpus.complaints() as complaints:
        try:
            return jax.devices("gpu" if on_gpu else None if hardware == "auto" else hardware.partition("_")[0])
        except RuntimeError as error:
            if peers.several() and any(word in str(error) for word in ("UNAVAILABLE", "DEADLINE_EXCEEDED")):
                peers.lost(brief(error))
            if on_gpu:
                reason = gpus.why_unusable(complaints[0] if complaints else str(error))
                raise InputError(f"JAX cannot use this machine's GPU: {reason} Or set hardware=cpu.") from error
            raise InputError(
                f"hardware={hardware}: JAX finds no such device ({brief(error)}). "
                "Install the tpu or cuda extra, or set hardware=cpu."
            ) from error


def _join(config: Run) -> None:
    found = cluster.detect()
    if found and config.skip_jax_distributed_system:
        raise InputError(
            f"{found.source} describes a job of several processes, and with skip_jax_distributed_system=true each "
            "would train alone. Remove that key."
        )
    on_tpu = has_tpu() and config.hardware in ("auto", "tpu") and not config.skip_jax_distributed_system
    if not found and not on_tpu:
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    arguments: dict[str, Any] = (found.arguments if found else {}) | {
        "initialization_timeout": config.jax_distributed_initialization_timeout,
        "heartbeat_timeout_seconds": config.jax_distributed_heartbeat_timeout,
        "shutdown_timeout_seconds": 20,  # A process that fails alone waits this long for the others.
    }
    if found and found.address:
        note(f"process {found.rank} of {found.processes} joins {found.address}, as {found.source} says")
        if found.address.startswith(("127.", "localhost:")):  # JAX would listen on every interface.
            arguments["coordinator_bind_address"] = found.address
    peers.exit_on_abort()
    # Without a handler, SIGTERM also ends a process that is waiting for the others. There is nothing to save yet.
    main = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL) if main else None
    try:
        jax.distributed.initialize(**arguments)  # It tries again until the first host's name resolves.
    except ValueError as error:
        if found:  # Otherwise this is a TPU outside a cloud, and its runtime finds any other hosts.
            raise InputError(f"{found.source} describes a job that cannot start: {brief(error)}") from error
    finally:
        if handler:
            signal.signal(signal.SIGTERM, handler)


def use_cache(folder: str) -> None:
    path = user_path(folder).absolute()
    if folder and "://" not in folder:
        with accessing(f"jax_cache_dir={folder}"):
            path.mkdir(parents=True, exist_ok=True)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)  # The first weights' program too.
    setting = str(path) if folder else None
    if setting != jax.config.jax_compilation_cache_dir:
        from jax.experimental.compilation_cache import compilation_cache

        jax.config.update("jax_compilation_cache_dir", setting)
        compilation_cache.reset_cache()  # JAX reads the setting once, and an earlier run may have used another.
