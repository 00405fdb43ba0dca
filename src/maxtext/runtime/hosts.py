"""Starts JAX on this host, and explains why its devices do not start."""

import os
import re

import jax
import jax.extend

from maxtext.configs.schema import Config, Run
from maxtext.errors import InputError, Unavailable, brief, note, silent
from maxtext.runtime import allocator, compilation_cache, determinism, gpus, joining, peers
from maxtext.runtime.cluster import has_tpu
from maxtext.runtime.retries import with_retries
from maxtext.specs.hardware import gpu_share

# What a runtime says while another process holds its chips, their driver is starting, or a peer is late.
TRANSIENT = re.compile(
    "busy|already in use|lockfile|TPU initialization failed|no supported devices found"
    "|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|SYSTEM_NOT_READY|OUT_OF_MEMORY|ECC_UNCORRECTABLE"
)
ADVICE_OF_JAX = re.compile(r" \((set JAX_PLATFORMS|you may need to uninstall).*", re.DOTALL)  # It leads to the CPU.
# Without these, libtpu asks a cloud metadata server what machine it is on, and allows one process at a time.
OFFLINE_LIBTPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def start(config: Config) -> list[jax.Device]:
    """Joins the other processes, starts JAX, and returns the devices to run on."""
    gpus.set_memory_fraction()
    if config.deterministic and gpus.expected(config.hardware):
        determinism.make_process_deterministic()
    if not jax.distributed.is_initialized():
        joining.join(config)
    if gpus.expected(config.hardware):
        gpus.keep_one_pool(jax.distributed.is_initialized())
    if not has_tpu():
        keep_libtpu_offline()
    if config.hardware == "cpu" and not jax.config.jax_platforms:
        jax.config.update("jax_platforms", "cpu")  # Otherwise JAX would claim the accelerators as well.
    devices = _devices(config)
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise InputError(
            f"These devices belong to {jax.process_count()} hosts, which have not joined. Remove "
            "skip_jax_distributed_system, or set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID."
        )
    if peers.is_multi_process() and len({device.process_index for device in devices}) == 1:
        raise InputError(f"Each process sees only its own {devices[0].platform} devices, and would train alone.")
    if jax.process_index():
        silent.set()
    if devices[0].platform == "gpu" and config.deterministic != determinism.autotuning_is_off(config.compile_xla_flags):
        note(
            f"deterministic={str(config.deterministic).lower()} does not reach every program: XLA_FLAGS or "
            "compile_xla_flags overrides it, or JAX had started in this process before the job"
        )
    compilation_cache.use(compilation_cache.folder_for(config, devices[0].platform))
    if devices[0].platform == "cpu":
        allocator.keep_freed_memory()
    return devices


def keep_libtpu_offline() -> None:
    """Keeps libtpu from asking a cloud metadata server, on a machine without a TPU."""
    for variable, value in OFFLINE_LIBTPU.items():
        os.environ.setdefault(variable, value)


def _devices(config: Run) -> list[jax.Device]:
    """Starts JAX's backend and returns its devices, with retries while the failure is transient."""
    hardware, on_gpu = config.hardware, gpus.expected(config.hardware)
    if on_gpu:
        gpu_share()  # Refuses what JAX would fail on.
        backend: str | None = "gpu"
    else:
        backend = None if hardware == "auto" else hardware.partition("_")[0]
    faults: list[str] = []

    def attempt() -> list[jax.Device]:
        if faults:
            jax.extend.backend.clear_backends()  # Or JAX would go on with those that did start, such as the CPU.
        with gpus.plugin_failures() as failures:
            try:
                return jax.devices(backend)
            except RuntimeError as error:
                message = failures[0] if failures else str(error)
                # A runtime that failed once may fail otherwise the next time, so only the first fault is judged.
                if not faults and (permanent := _permanent_error(hardware, on_gpu, message)):
                    raise permanent from error
                faults.append(brief(ADVICE_OF_JAX.sub("", message), 300).rstrip("."))
                raise Unavailable(f"The devices did not start: {faults[0]}") from error

    return with_retries(config, attempt, "look for another process that holds them")


def _permanent_error(hardware: str, on_gpu: bool, message: str) -> InputError | None:
    """Returns the error to report for a backend that did not start, or None if the failure may be transient."""
    if "Permission denied" in message and (on_gpu or has_tpu()):
        return InputError(f"This user may not open the devices ({brief(message)}). Allow it to, or run as root.")
    if (
        TRANSIENT.search(message)
        and "INVALID_ARGUMENT" not in message
        and (on_gpu or has_tpu() or peers.is_multi_process())
    ):
        return None
    if on_gpu:
        return InputError(f"JAX cannot use this machine's GPU: {gpus.why_unusable(message)} Or set hardware=cpu.")
    return InputError(
        f"hardware={hardware}: JAX finds no such device ({brief(message)}). "
        "Install the tpu or cuda extra, or set hardware=cpu."
    )
