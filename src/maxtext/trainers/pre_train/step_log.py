"""Reports each step while the next one runs, so that the device never waits for the host."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from maxtext.errors import Diverged
from maxtext.metrics.report import HEALTH, TIME, Record, Stats, Timing, Writer
from maxtext.trainers.objectives.loss import Sums


class StepLog:
    """Turns each step's statistics into a record on a thread, and writes the record one step later."""

    def __init__(
        self, write: Writer, make_record: Callable[[int, Stats, Timing], Record], check: Writer | None = None
    ) -> None:
        """`make_record` runs on the log's thread. `write` runs on the caller's, and then `check`, once for a step."""
        self.write, self.make_record, self.check = write, make_record, check
        self._waiter = ThreadPoolExecutor(1)
        self._pending: tuple[int, Future[Record]] | None = None
        self._last_end = 0.0
        self._faults: dict[int, str | None] = {}  # For a step that is not finite, the first tensor that went wrong.

    def add(self, step: int, stats: Sums, requested_at: float, loaded_at: float) -> None:
        """Takes a dispatched step, with when its batch was requested and loaded, and writes the step before it."""
        record = self._waiter.submit(self._wait, step, stats, requested_at, loaded_at)
        self.flush()
        self._pending = step, record

    def flush(self) -> None:
        """Waits for the step that was added last, and writes it."""
        if self._pending:
            step, record = self._pending
            self.amend(step, record.result())
            self._pending = None
            if self.check:
                self.check(step, record.result())

    @property
    def unwritten_step(self) -> int | None:
        """The step that waits to be written. After `flush` has found a value that is not finite, it is that step."""
        return self._pending[0] if self._pending else None

    def discard(self) -> None:
        """Waits for the steps that were added, and forgets those that are not written."""
        self._waiter.submit(lambda: None).result()
        self._pending = None

    def amend(self, step: int, record: Record) -> None:
        """Adds metrics to the record of the step that was written last. A value that is not finite raises."""
        # The loss is checked first, so that the message names it if it is among the values that diverged.
        for name, value in sorted(record.items(), key=lambda item: item[0] != "learning/loss"):
            if not math.isfinite(value):
                fault = self._faults.get(step)
                raise Diverged(
                    f"{name} is {value} at step {step}" + (f". The first to go wrong is {fault}" if fault else ""),
                    "That state was not saved. "
                    "Lower learning_rate or check the data, and run again to resume from the last checkpoint.",
                )
        self.write(step, record)

    def idle_seconds(self, since: float) -> float:
        """Returns for how much of the time from `since` until now the devices have had no step to run."""
        if self._pending and not self._pending[1].done():
            return 0.0
        return time.perf_counter() - max(since, self._last_end)

    def close(self) -> None:
        self._waiter.shutdown()

    def _wait(self, step: int, stats: Sums, requested_at: float, loaded_at: float) -> Record:
        """Waits for a step and returns its record. A thread of its own sees exactly when the step ends."""
        values = jax.tree.map(lambda value: value.tolist(), jax.device_get(stats))
        start, self._last_end = max(requested_at, self._last_end), time.perf_counter()
        timing = Timing(self._last_end - start, loaded_at - requested_at, max(loaded_at - start, 0.0))
        record = {TIME: time.time()} | self.make_record(step, values, timing)
        if HEALTH in values and not all(map(math.isfinite, record.values())):
            self._faults[step] = values[HEALTH].first_fault(record.get("learning/loss", 0), values["raw_grad_norm"])
        return record
