"""Accounts for a run's time over all of its jobs. Its goodput is the share that trained a step for the first time."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import BaseModel, Field, computed_field

from maxtext.metrics.report import DATA_WAIT, STEP_TIME, TIME

GOODPUT = "perf/goodput"
TRAINING, COMPILING, DATA, SAVING, EVALUATING = "training", "compiling", "waiting for data", "saving", "evaluating"
REPEATED, STARTING, DOWN, OTHER = "steps done twice", "starting", "down", "other"
USES = (TRAINING, COMPILING, DATA, SAVING, EVALUATING, REPEATED, STARTING, DOWN, OTHER)
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Account(BaseModel):
    """What a run's time has gone to. Each moment since its first start has exactly one use."""

    seconds: dict[str, Seconds] = dict.fromkeys(USES, 0.0)
    until: Seconds = 0.0  # The last moment that is counted, in Unix seconds.
    steps_reached: int = 0  # The most steps that the run has ever had done.

    @computed_field  # type: ignore[prop-decorator]
    @property
    def goodput(self) -> float:
        return self.seconds.get(TRAINING, 0.0) / (sum(self.seconds.values()) or 1)

    def add(self, use: str, seconds: float) -> None:
        """Adds time to a use, or takes it away. No use falls below 0."""
        self.seconds[use] = max(self.seconds.get(use, 0.0) + seconds, 0.0)

    def add_step(self, step: int, record: Mapping[str, float]) -> None:
        """Finds the use of a step's time, which has so far been counted as OTHER."""
        seconds = min(record[STEP_TIME], self.seconds.get(OTHER, 0.0))
        self.add(OTHER, -seconds)
        if step < self.steps_reached:
            self.add(REPEATED, seconds)
        else:
            waited = min(record[DATA_WAIT], seconds)
            self.add(DATA, waited)
            self.add(TRAINING, seconds - waited)
            self.steps_reached = step + 1

    def with_later_steps(self, records: Sequence[Mapping[str, Any]]) -> "Account":
        """Returns a copy with the steps that a killed job logged after it last wrote its account."""
        account = self.model_copy(deep=True)
        for record in records:
            if GOODPUT in record and record[TIME] > account.until:
                account.add(OTHER, record[TIME] - account.until)
                account.until = record[TIME]
                account.add_step(record["step"], record)
        return account

    def lines(self) -> list[str]:
        """Returns the goodput, and then a row for each use."""
        total = sum(self.seconds.values())
        rows = [(use, self.seconds.get(use, 0.0)) for use in USES]
        return [
            f"goodput     {self.goodput:.1%} of {duration(total)}",
            *(f"  {use:<17}{seconds / (total or 1):>6.1%}  {duration(seconds)}" for use, seconds in rows),
        ]


class Timer:
    """Keeps a run's account during one job. The loop tells it what it does, and any thread may read the account."""

    def __init__(self) -> None:
        self._account, self._lock = Account(), threading.Lock()
        self._use, self._since = STARTING, time.monotonic()

    def carry_over(self, earlier: Account, was_down: bool) -> None:
        """Goes on from the account of the earlier jobs. Call it while this job is still starting.

        `was_down` says whether the time between the jobs counts, which it does not for a run that had finished.
        """
        with self._lock:
            self._account, now = earlier.model_copy(deep=True), time.monotonic()
            between = max(time.time() - earlier.until, 0.0)  # That job's host can have had another clock.
            starting = min(now - self._since, between)  # This job can have begun before that one ended.
            self._account.add(DOWN, between - starting if was_down else 0.0)
            self._since = now - starting

    def switch(self, use: str) -> None:
        """Counts the time so far, and gives the time from now on to `use`. Steps run under OTHER."""
        with self._lock:
            now = time.monotonic()
            self._account.add(self._use, now - self._since)
            self._use, self._since = use, now

    @contextmanager
    def spending(self, use: str) -> Iterator[None]:
        """Gives the block's time to `use`. No step may be running on the devices."""
        earlier = self._use
        self.switch(use)
        try:
            yield
        finally:
            self.switch(earlier)

    def add_step(self, step: int, record: Mapping[str, float]) -> float:
        """Counts a step that has ended, and returns the run's goodput."""
        self.switch(self._use)
        with self._lock:
            self._account.add_step(step, record)
            return self._account.goodput

    def account(self) -> Account:
        """Returns the account. It leaves out a step that is under way, so that one that hangs counts as DOWN later."""
        with self._lock:
            account, open_seconds = self._account.model_copy(deep=True), time.monotonic() - self._since
            account.until = time.time()
            if self._use == OTHER:
                account.until -= open_seconds
            else:
                account.add(self._use, open_seconds)
        return account


def duration(seconds: float) -> str:
    """Returns a length of time in the unit that suits it."""
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"
