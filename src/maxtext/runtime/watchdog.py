"""Ends a process whose step hangs, so that its job is started again and its chips do not idle."""

import faulthandler
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from maxtext.errors import LOST_PEER


class Watchdog:
    """Ends the process if `progress` is not called within the timeout."""

    def __init__(self, seconds: int = 0) -> None:
        """Starts at once if it is given a timeout."""
        self.waited, self.paused, self.step = 0, False, 0
        self.closed = threading.Event()
        self.start(seconds)

    def start(self, seconds: int) -> None:
        """Starts to watch with this timeout. With 0 seconds it never ends the process."""
        self.seconds = seconds
        if seconds:
            threading.Thread(target=self._watch, daemon=True).start()

    def progress(self, step: int) -> None:
        """Resets the timer, and notes the step for the error message."""
        self.step, self.waited = step, 0

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Stops the timer during work that can take any time, such as compiling."""
        self.paused = True
        try:
            yield
        finally:
            self.waited, self.paused = 0, False

    def close(self) -> None:
        self.closed.set()

    def _watch(self) -> None:
        while not self.closed.wait(1):  # It counts its own ticks, so time in which the process is suspended is free.
            self.waited += not self.paused
            if self.waited > self.seconds:
                print(
                    f"error: step {self.step} has hung for hung_step_timeout={self.seconds} seconds. Start the job "
                    "again to resume from the last checkpoint. Each thread is at:",
                    file=sys.stderr,
                    flush=True,
                )
                faulthandler.dump_traceback(2)
                os._exit(LOST_PEER)
