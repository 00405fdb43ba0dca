"""Reports each step while the next one runs, so that the device never waits for the host."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from maxtext.errors import Diverged
from maxtext.metrics.report import Record, Stats, Timing, Writer
from maxtext.trainers.loss import Sums


class StepLog:
    def __init__(self, write: Writer, describe: Callable[[int, Stats, Timing], Record]) -> None:
        """`describe` can be replaced after a flush."""
        self.write, self.describe = write, describe
        self.watcher = ThreadPoolExecutor(1)
        self.pending: tuple[int, Future[Record]] | None = None
        self.last_end = 0.0

    def add(self, step: int, stats: Sums, began: float, loaded: float) -> None:
        """Takes a step that was dispatched, with when its batch was asked for and came. Writes the step before."""
        record = self.watcher.submit(self._wait, step, stats, began, loaded)
        self.flush()
        self.pending = step, record

    def flush(self) -> None:
        """Waits for the step that was added last, and writes it."""
        if self.pending:
            step, record = self.pending
            self.amend(step, record.result())
            self.pending = None

    def amend(self, step: int, record: Record) -> None:
        """Adds to the record of the step that was written last."""
        for name, value in sorted(record.items(), key=lambda item: item[0] != "learning/loss"):
            if not math.isfinite(value):
                raise Diverged(
                    f"{name} is {value} at step {step}. That state was not saved. "
                    "Lower learning_rate or check the data, and run again to resume from the last checkpoint."
                )
        self.write(step, record)

    def close(self) -> None:
        self.watcher.shutdown()

    def _wait(self, step: int, stats: Sums, began: float, loaded: float) -> Record:
        """Runs on its own thread, which sees the moment at which the step ends whatever the loop is doing."""
        values = {name: value.tolist() for name, value in jax.device_get(stats).items()}
        start, self.last_end = max(began, self.last_end), time.perf_counter()
        return self.describe(step, values, Timing(self.last_end - start, loaded - began))
