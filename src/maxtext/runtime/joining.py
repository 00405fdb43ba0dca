"""Connects the processes of a job through JAX's distributed runtime."""

import re
import signal
import socket
import threading
from functools import partial
from typing import Any

import jax

from maxtext.configs.schema import Run
from maxtext.errors import InputError, Unavailable, brief, cause, note
from maxtext.runtime import cluster, peers
from maxtext.runtime.cluster import has_tpu
from maxtext.runtime.retries import restart_message, with_retries

# What JAX says while a cloud has not published the first host's name, or the list of hosts.
NOT_YET = re.compile("Failed to recognize coordinator|Getting metadata|TPU process addresses file")


def join(config: Run) -> None:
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
            with_retries(config, partial(_try_port, membership.address), "end the process that has it, or use another")
    peers.exit_on_abort()
    # Without a handler, SIGTERM also ends a process that is waiting for the others. There is nothing to save yet.
    main = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL) if main else None
    advice = "check that every host is up" if membership else "set skip_jax_distributed_system=true on a lone TPU host"
    try:
        with_retries(config, partial(_initialize, membership, arguments), advice)
    except jax.errors.JaxRuntimeError as error:  # JAX has waited already, and cannot connect twice.
        raise Unavailable(restart_message(f"The hosts did not join: {cause(error)}", advice)) from error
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
