"""How the processes of a job agree, and how one ends when another has gone.

They talk through JAX's coordination service and not through the devices, which run the last step meanwhile.
"""

import ctypes
import hashlib
import itertools
import json
import os
import re
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import jax
from jax._src import distributed

from maxtext import errors
from maxtext.errors import LOST_PEER, CommandError, InputError, Unavailable, brief, out_of_memory

PATIENCE_MS = 2**31 - 1  # Heartbeats notice a peer that has gone, and the watchdog one that hangs.
OWN_FAULTS = ("INVALID_ARGUMENT", "UNIMPLEMENTED", "INTERNAL: Mosaic")  # A restart would meet these again.
# A machine's faults, and not a program's. The next start may get other machines.
MACHINE_FAULTS = re.compile("^(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|DATA_LOSS)|ECC_UNCORRECTABLE|NVLINK_UNCORRECTABLE")
_rounds: dict[str, Iterator[int]] = {}
_leaving: list[BaseException] = []  # Why this process is ending, if it knows.


def several() -> bool:
    return jax.distributed.is_initialized() and distributed.global_state.num_processes > 1


def gather(value: Any, channel: str = "maxtext") -> list[Any]:
    """Waits for all processes. Gives, in their order, the values that are not None, which must fit JSON.

    Each thread needs a channel of its own.
    """
    if not several():
        return [] if value is None else [value]
    client: Any = distributed.global_state.client
    number, own = next(_rounds.setdefault(channel, itertools.count(1))), f"{jax.process_index():09}"
    if value is not None:
        client.key_value_set(f"{channel}/{number}/{own}", json.dumps(value))
    client.wait_at_barrier(channel, PATIENCE_MS)
    if jax.process_index() == 0:
        client.key_value_delete(f"{channel}/{number - 1}")  # All have read it.
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(f"{channel}/{number}"))]


def first_hosts(value: Any) -> Any:
    return gather([value] if jax.process_index() == 0 else None)[0][0]


@contextmanager
def synchronized_errors(channel: str = "maxtext") -> Iterator[None]:
    """An error that any process meets inside is raised by all. They must not wait for each other inside."""
    met = None
    try:
        yield
    except CommandError as error:
        met = error
    reports = gather(met and (jax.process_index(), type(met).__name__, str(met), met.exit_code), channel)
    if reports:
        rank, name, message, code = min(reports, key=lambda report: report[3] != 1)  # A failure outranks a stop.
        if met and (rank == jax.process_index() or (str(met), met.exit_code) == (message, code)):
            raise met
        kind = getattr(errors, name)
        theirs = kind.__new__(kind, f"process {rank}: {message}")
        theirs.exit_code = code
        raise theirs


@contextmanager
def ending_on_peer_failure() -> Iterator[None]:
    """A failure of the runtime ends a process of several at once, as a clean exit would wait for the others."""
    _leaving.clear()
    try:
        yield
    except (SystemExit, KeyboardInterrupt) as error:  # A signal, before there is anything to save.
        if several():
            os._exit(getattr(error, "code", 128 + signal.SIGINT))
        raise
    except CommandError as error:
        if several() and _from_runtime(error.__cause__):
            lost(str(error))
        _leaving.append(error)
        raise
    except Exception as error:
        if several() and _from_runtime(error):
            lost(brief(error))
        if _from_runtime(error) and MACHINE_FAULTS.search(str(error)):
            raise Unavailable(f"A device failed ({brief(error)}). Start the job again to resume.") from error
        _leaving.append(error)
        raise


def exit_on_abort() -> None:
    """JAX's client aborts when it misses a peer. Python's own handlers would not run in time, so this one is C's."""
    ctypes.CDLL(None).signal(signal.SIGABRT, _aborted)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _aborted(number: int) -> None:
    if _leaving:
        os._exit(getattr(_leaving[0], "exit_code", 1))
    lost("JAX's runtime stopped, for the reason above")


def _from_runtime(error: BaseException | None) -> bool:
    if error is None or str(error).startswith(OWN_FAULTS) or out_of_memory(error):
        return False
    return isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error) or _from_runtime(error.__cause__)


def lost(reason: str) -> NoReturn:
    message = f"error: lost a peer ({reason}). Start all hosts again to resume from the last checkpoint."
    print(message, file=sys.stderr, flush=True)
    os._exit(LOST_PEER)


def check_same(values: Mapping[str, object]) -> None:
    """That every host has the same of each."""
    digests = {key: hashlib.sha256(repr(value).encode()).hexdigest()[:12] for key, value in values.items()}
    theirs = first_hosts(digests)
    with synchronized_errors():
        if other := [key for key in digests if digests[key] != theirs.get(key)]:
            raise InputError(f"The hosts differ in {', '.join(other)}. Give all the same settings and files.")
