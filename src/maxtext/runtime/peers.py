"""Lets the processes of a job agree on values and errors, and ends one when another has gone.

They talk through JAX's coordination service and not through the devices, which run the last step meanwhile.
"""

import ctypes
import hashlib
import itertools
import json
import os
import re
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import jax
from jax._src import distributed

from maxtext import errors
from maxtext.errors import CommandError, InputError, Unavailable, brief, out_of_memory
from maxtext.runtime import exits

BARRIER_TIMEOUT_MS = 2**31 - 1  # Heartbeats notice a peer that has gone, and the watchdog one that hangs.
PROGRAM_FAULTS = ("INVALID_ARGUMENT", "UNIMPLEMENTED", "INTERNAL: Mosaic")  # A restart would meet these again.
# A machine's faults, and not a program's. The next start may get other machines.
MACHINE_FAULTS = re.compile("^(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|DATA_LOSS)|ECC_UNCORRECTABLE|NVLINK_UNCORRECTABLE")
_rounds: dict[str, Iterator[int]] = {}
_exit_reason: list[BaseException] = []  # Why this process is ending, if it knows.


def is_multi_process() -> bool:
    """Returns whether this process is one of several in its job."""
    return jax.distributed.is_initialized() and distributed.global_state.num_processes > 1


def gather(value: Any, channel: str = "maxtext") -> list[Any]:
    """Waits for all processes, and returns those of their values that are not None, in the order of their ranks.

    The values must fit JSON. Each thread needs a channel of its own.
    """
    if not is_multi_process():
        return [] if value is None else [value]
    client: Any = distributed.global_state.client
    number, own_key = next(_rounds.setdefault(channel, itertools.count(1))), f"{jax.process_index():09}"
    if value is not None:
        client.key_value_set(f"{channel}/{number}/{own_key}", json.dumps(value))
    client.wait_at_barrier(channel, BARRIER_TIMEOUT_MS)
    if jax.process_index() == 0:
        client.key_value_delete(f"{channel}/{number - 1}")  # All have read it.
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(f"{channel}/{number}"))]


def from_first_host(value: Any) -> Any:
    """Returns the first process's value on every process. Every process must call this."""
    return gather([value] if jax.process_index() == 0 else None)[0][0]


def host_names() -> list[str]:
    """Returns how a message names each process, in the order of their ranks. Every process must call this."""
    return gather(f"host {socket.gethostname()} (process {jax.process_index()})")


@contextmanager
def synchronized_errors(channel: str = "maxtext") -> Iterator[None]:
    """Raises on all processes an error that any of them meets in the block. They must not wait for each other in it."""
    local_error: CommandError | None = None
    try:
        yield
    except CommandError as error:
        local_error = error
    report = None
    if local_error:
        report = (
            jax.process_index(),
            type(local_error).__name__,
            local_error.problem,
            local_error.exit_code,
            local_error.advice,
        )
    reports = gather(report, channel)
    if reports:
        # A failure outranks a stop.
        rank, name, message, code, advice = min(reports, key=lambda report: report[3] != 1)
        if local_error and (
            rank == jax.process_index() or (local_error.problem, local_error.exit_code) == (message, code)
        ):
            raise local_error
        kind = getattr(errors, name)
        remote_error = kind.__new__(kind, f"process {rank}: {message}")
        remote_error.exit_code, remote_error.advice = code, advice
        raise remote_error


@contextmanager
def ending_on_peer_failure() -> Iterator[None]:
    """Ends a process of several at once when the runtime fails, as a clean exit would wait for the others."""
    _exit_reason.clear()
    try:
        yield
    except (SystemExit, KeyboardInterrupt) as error:  # A signal, before there is anything to save.
        if is_multi_process():
            code = getattr(error, "code", 128 + signal.SIGINT) or 0
            if not isinstance(code, int):  # A plug-in has called sys.exit with a message.
                print(code, file=sys.stderr, flush=True)
            os._exit(code if isinstance(code, int) else 1)
        raise
    except CommandError as error:
        if is_multi_process() and _from_runtime(error.__cause__):
            exit_for_lost_peer(str(error))
        _exit_reason.append(error)
        raise
    except Exception as error:
        if is_multi_process() and _from_runtime(error):
            exit_for_lost_peer(brief(error))
        if _from_runtime(error) and MACHINE_FAULTS.search(str(error)):
            raise Unavailable(f"A device failed ({brief(error)}). Start the job again to resume.") from error
        _exit_reason.append(error)
        raise


def exit_on_abort() -> None:
    """Handles the abort of JAX's client when it misses a peer. The handler is C's, as Python's would run too late."""
    ctypes.CDLL(None).signal(signal.SIGABRT, _aborted)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _aborted(number: int) -> None:
    if _exit_reason:
        os._exit(getattr(_exit_reason[0], "exit_code", 1))
    exit_for_lost_peer("JAX's runtime stopped, for the reason above")


def _from_runtime(error: BaseException | None) -> bool:
    """Returns whether an error or its cause is a failure of JAX's runtime, and not of the program or its memory."""
    if error is None or str(error).startswith(PROGRAM_FAULTS) or out_of_memory(error):
        return False
    return isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error) or _from_runtime(error.__cause__)


def exit_for_lost_peer(reason: str) -> NoReturn:
    """Ends the process at once, with the exit code that asks for a restart."""
    message = f"lost a peer ({reason}). Start all hosts again to resume from the last checkpoint."
    print(f"error: {message}", file=sys.stderr, flush=True)
    exits.exit_for_restart(exits.LOST_HOST, message)


def check_same(values: Mapping[str, object]) -> None:
    """Raises on every host if any has other values than the first. The error names their keys."""
    digests = {key: hashlib.sha256(repr(value).encode()).hexdigest()[:12] for key, value in values.items()}
    expected = from_first_host(digests)
    with synchronized_errors():
        if differing := [key for key in digests if digests[key] != expected.get(key)]:
            raise InputError(f"The hosts differ in {', '.join(differing)}. Give all the same settings and files.")
