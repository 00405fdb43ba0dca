"""Lets the loop finish its step and save when a signal asks it to stop, or to save and go on."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields a list that collects SIGTERM and SIGINT. A second Ctrl-C stops at once."""
    received: list[int] = []

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGTERM, signal.SIGINT) if _in_main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class SaveSignals:
    """Notices SIGUSR1 until it is closed, unless the user's program has a handler of its own."""

    _count = 0  # Of the whole process, in which several runs can be open.

    def __init__(self) -> None:
        self._taken, self._previous = self._count, signal.getsignal(signal.SIGUSR1)
        self._installed = _in_main_thread() and self._previous in (signal.SIG_DFL, signal.SIG_IGN)
        if self._installed:
            signal.signal(signal.SIGUSR1, self._handle)
            signal.siginterrupt(signal.SIGUSR1, False)  # The run goes on, so no library's system call may fail.

    @property
    def pending(self) -> bool:
        return self._taken < self._count

    def take(self) -> bool:
        """Returns whether the signal has come since the last call."""
        earlier, self._taken = self._taken, self._count
        return earlier < self._taken

    def close(self) -> None:
        if self._installed and _in_main_thread():
            signal.signal(signal.SIGUSR1, self._previous)

    @staticmethod
    def _handle(number: int, frame: Any) -> None:
        SaveSignals._count += 1


@contextmanager
def shielding_children() -> Iterator[None]:
    """Keeps SIGUSR1 from the processes that this thread starts, as a scheduler can send it to all of a job's."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
