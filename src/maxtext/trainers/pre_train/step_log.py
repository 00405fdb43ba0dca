"""Reports each step while the next one runs, so that the device never waits for the host."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from maxtext.errors import RunError
from maxtext.metrics.report import Record, Stats
from maxtext.metrics.writers import Writer
from maxtext.trainers.loss import Sums


class StepLog:
    def __init__(self, write: Writer, describe: Callable[[Stats, float], Record]) -> None:
        """`describe` makes the record of a step's stats and its seconds."""
        self.write, self.describe = write, describe
        self.watcher = ThreadPoolExecutor(1)
        self.pending: tuple[int, Future[Record]] | None = None
        self.last_end = 0.0

    def add(self, step: int, stats: Sums, began: float) -> None:
        """Takes a step that was dispatched, and writes the one before. `began` is when its batch was asked for."""
        record = self.watcher.submit(self._wait, stats, began)
        self.flush()
        self.pending = step, record

    def latest(self) -> Record:
        """Waits for the step that was added last. What is put in its record is written with it."""
        assert self.pending
        step, future = self.pending
        record = future.result()
        for name, value in record.items():
            if not math.isfinite(value):
                raise RunError(
                    f"{name} is {value} at step {step}. That state was not saved. "
                    "Lower learning_rate or check the data, and run again to resume from the last checkpoint."
                )
        return record

    def flush(self) -> None:
        if self.pending:
            self.write(self.pending[0], self.latest())
            self.pending = None

    def close(self) -> None:
        self.watcher.shutdown()

    def _wait(self, stats: Sums, began: float) -> Record:
        """Runs on its own thread, which sees the moment at which the step ends whatever the loop is doing."""
        values = {name: value.tolist() for name, value in jax.device_get(stats).items()}
        start, self.last_end = max(began, self.last_end), time.perf_counter()
        return self.describe(values, self.last_end - start)
