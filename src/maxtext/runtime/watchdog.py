"""Ends a process whose step hangs, so that its job is started again and its chips do not idle."""

import faulthandler
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from maxtext.runtime import exits

STARTING, TRAINING, EVALUATING, ENDING = "starting", "training", "evaluating", "ending"
IDLE = "waiting for the program that owns its Job"


class Watchdog:
    """Knows what the run is doing, and ends the process if `progress` is not called within the timeout."""

    def __init__(self, seconds: int = 0) -> None:
        """Starts at once if it is given a timeout."""
        self.paused, self.step = False, 0
        self.closed = threading.Event()
        self._begin(STARTING)
        self.start(seconds)

    def start(self, seconds: int) -> None:
        """Starts to watch with this timeout. With 0 seconds it never ends the process."""
        self.seconds = seconds
        if seconds:
            threading.Thread(target=self._watch, daemon=True).start()

    def progress(self, step: int, activity: str = TRAINING) -> None:
        """Resets the timer, and notes the step for the error message."""
        self.step = step
        if not self.paused:
            self._begin(activity)

    @contextmanager
    def pause(self, activity: str) -> Iterator[None]:
        """Stops the timer during work that can take any time, such as compiling."""
        earlier, was_paused, self.paused = self.activity, self.paused, True
        self._begin(activity)
        try:
            yield
        finally:
            self._begin(earlier)
            self.paused = was_paused

    def close(self) -> None:
        self._begin(ENDING)
        self.closed.set()

    def _begin(self, activity: str) -> None:
        self.since, self.activity, self.waited = time.monotonic(), activity, 0

    def _watch(self) -> None:
        while not self.closed.wait(1):  # It counts its own ticks, so time in which the process is suspended is free.
            self.waited += not self.paused
            if self.waited > self.seconds:
                message = (
                    f"step {self.step} has hung for hung_step_timeout={self.seconds} seconds. Start the job again to "
                    "resume from the last checkpoint."
                )
                print(f"error: {message} Each thread is at:", file=sys.stderr, flush=True)
                faulthandler.dump_traceback(2)
                exits.exit_for_restart(exits.HANG, message)
