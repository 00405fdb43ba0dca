"""Sets up this process: its peers, its devices, its memory allocator and its compilation cache."""

import os
import re
import signal
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.extend
import tenacity

from maxtext.configs.schema import Config, Run
from maxtext.errors import InputError, Unavailable, brief, cause, note, silent
from maxtext.runtime import allocator, cluster, determinism, gpus, peers
from maxtext.runtime.cluster import has_tpu
from maxtext.specs.hardware import gpu_share
from maxtext.storage import access
from maxtext.storage.paths import user_path

T = TypeVar("T")
PAUSE_SECONDS = 5
# What JAX says while a cloud has not published the first host's name, or the list of hosts.
NOT_YET = re.compile("Failed to recognize coordinator|Getting metadata|TPU process addresses file")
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
        _join(config)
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
    use_cache(_cache_folder(config, devices[0].platform))
    if devices[0].platform == "cpu":
        allocator.keep_freed_memory()
    return devices


def _cache_folder(config: Config, platform: str) -> str:
    """Returns the compilation cache's folder, or an empty string if a cache could make processes wait forever.

    With XLA's autotuning, each process on GPUs does a share of the timings for all, so one that loads a program leaves
    the others waiting. A shared folder does not help, as each process looks for itself and takes a failed read for a
    miss. A TPU's compiler works alone.
    """
    no_autotuning = config.deterministic and determinism.autotuning_is_off(config.compile_xla_flags)
    if (platform == "gpu" and no_autotuning) or platform == "tpu" or not peers.is_multi_process():
        return config.jax_cache_dir
    if config.jax_cache_dir:
        note("without effect here: jax_cache_dir (not for several processes on CPUs, or on GPUs with autotuning)")
    return ""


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

    return _with_retries(config, attempt, "look for another process that holds them")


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


def _join(config: Run) -> None:
    """Connects this process to the others of its job, if the environment describes any."""
    membership = cluster.detect()
    if membership and config.skip_jax_distributed_system:
        raise InputError(
            f"{membership.source} describes a job of several processes, and with skip_jax_distributed_system=true "
            "each would train alone. Remove that key."
        )
    on_tpu = has_tpu() and config.hardware in ("auto", "tpu") and not config.skip_jax_distributed_system
    if not membership and not on_tpu:
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    arguments: dict[str, Any] = (membership.arguments if membership else {}) | {
        "initialization_timeout": config.jax_distributed_initialization_timeout,
        "heartbeat_timeout_seconds": config.jax_distributed_heartbeat_timeout,
        "shutdown_timeout_seconds": 20,  # A process that fails alone waits this long for the others.
    }
    if membership and membership.address:
        process = f"process {membership.rank} of {membership.processes}"
        note(f"{process} joins {membership.address}, as {membership.source} says")
        if membership.address.startswith(("127.", "localhost:")):  # JAX would listen on every interface.
            arguments["coordinator_bind_address"] = membership.address
        if membership.rank == 0:
            _with_retries(config, partial(_try_port, membership.address), "end the process that has it, or use another")
    peers.exit_on_abort()
    # Without a handler, SIGTERM also ends a process that is waiting for the others. There is nothing to save yet.
    main = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL) if main else None
    advice = "check that every host is up" if membership else "set skip_jax_distributed_system=true on a lone TPU host"
    try:
        _with_retries(config, partial(_initialize, membership, arguments), advice)
    except jax.errors.JaxRuntimeError as error:  # JAX has waited already, and cannot connect twice.
        raise Unavailable(_restart_message(f"The hosts did not join: {cause(error)}", advice)) from error
    finally:
        if handler:
            signal.signal(signal.SIGTERM, handler)


def _initialize(membership: cluster.Membership | None, arguments: dict[str, Any]) -> None:
    try:
        jax.distributed.initialize(**arguments)
    except jax.errors.JaxRuntimeError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        if isinstance(error, OSError) or NOT_YET.search(str(error)):  # An OSError is the cloud's metadata server's.
            raise Unavailable(f"The hosts did not join: {cause(error)}") from error
        if membership:  # Otherwise this is a TPU outside a cloud, and its runtime finds any other hosts.
            raise InputError(f"{membership.source} describes a job that cannot start: {brief(error)}") from error


def _try_port(address: str) -> None:
    """Raises if the coordinator's port is taken. JAX would crash, or share it with an earlier start's coordinator."""
    port = int(address.rpartition(":")[2])
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except PermissionError as error:
        raise InputError(f"This user may not listen on {address}. Give the coordinator a port above 1023.") from error
    except OSError as error:
        raise Unavailable(f"The coordinator's port {port} is taken") from error


def _with_retries(config: Run, attempt: Callable[[], T], advice: str) -> T:
    """Repeats `attempt` while it raises `Unavailable`, for as long as the other hosts wait."""
    seconds = config.jax_distributed_initialization_timeout

    def announce(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            limit = f"jax_distributed_initialization_timeout={seconds} s"
            note(f"{state.outcome.exception()}. Trying again for up to {limit}")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        stop=tenacity.stop_after_delay(seconds),
        wait=tenacity.wait_fixed(min(PAUSE_SECONDS, seconds)),
        before_sleep=announce,
        reraise=True,
    )
    try:
        return retrying(attempt)
    except Unavailable as error:
        raise Unavailable(_restart_message(str(error), advice)) from error.__cause__


def _restart_message(problem: str, advice: str) -> str:
    return f"{problem}. Start the job again, and if this lasts, {advice}."


def use_cache(folder: str) -> None:
    """Points JAX's compilation cache at a folder. An empty string turns the cache off."""
    path = user_path(folder).absolute()
    if folder and "://" not in folder:
        access.with_retries(f"jax_cache_dir={folder}", partial(path.mkdir, parents=True, exist_ok=True))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)  # The first weights' program too.
    setting = str(path) if folder else None
    if setting != jax.config.jax_compilation_cache_dir:
        from jax.experimental.compilation_cache import compilation_cache

        jax.config.update("jax_compilation_cache_dir", setting)
        compilation_cache.reset_cache()  # JAX reads the setting once, and an earlier run may have used another.
