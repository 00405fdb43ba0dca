"""Defines the file in which a job reports on itself every few seconds, and the lock that shows that it lives."""

import fcntl
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from maxtext.metrics.records import replace
from maxtext.monitoring.goodput import Account
from maxtext.storage import access, temporary

FOLDER, FILE, LOCK = ".control", "heartbeat.json", "lock"
PERIOD_SECONDS = 2.0  # A bucket takes one write a second to an object.
RUNNING, SILENT = "running", "silent"  # The other statuses are those of last_status.json: stopped, failed, finished.
RECENT_STEPS = 20  # The speed is the median over so many.


class Heartbeat(BaseModel):
    """What a job last said of itself. Durations are measured on the job's host, so no two clocks are compared."""

    status: str
    message: str = ""  # Why the run is not running.
    step: int | None = None  # The last one that is done, numbered as in the metrics.
    steps: int | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    step_seconds: float | None = None
    seconds_left: float | None = None
    checkpoint: int | None = None  # The step of the newest.
    account: Account | None = None  # The next job goes on from it.
    slow_host: str = ""  # One whose data keeps the others waiting.
    activity: str = ""
    activity_seconds: float = 0.0  # Since the activity began, or last made progress.
    time: float | None = None
    host: str = ""
    machine: str = ""  # Where the job holds the lock. It is empty if the folder has no locks.
    job: str = ""  # Each start of a run has another.
    saves: bool = True  # Whether checkpointing is on.
    requests: dict[str, int | None] = {}  # Those that the job has seen, each with the step that it saved for it.


def write(run: Path, heartbeat: Heartbeat) -> None:
    replace(run / FOLDER / FILE, heartbeat.model_dump_json().encode(errors="replace"))


def read(run: Path) -> Heartbeat | None:
    """Returns a run's last heartbeat, or None if it has none that can be read."""
    with suppress(ValidationError):
        return Heartbeat.model_validate_json(access.read(run / FOLDER / FILE) or b"")
    return None


def figures(records: Sequence[Mapping[str, Any]], devices: int, total_tokens: float) -> dict[str, Any]:
    """Returns a heartbeat's loss, speed and time left, from the last records of a run that ends at `total_tokens`."""
    if not records:
        return {}
    speed = devices * statistics.median(record["perf/per_device_tokens_per_sec"] for record in records)
    return {
        "step": records[-1]["step"],
        "loss": next((record["learning/loss"] for record in reversed(records) if "learning/loss" in record), None),
        "tokens_per_second": speed,
        "step_seconds": statistics.median(record["perf/step_time_seconds"] for record in records),
        "seconds_left": max(total_tokens - records[-1]["perf/total_tokens"], 0) / speed,
    }


@contextmanager
def holding_lock(run: Path) -> Iterator[str]:
    """Holds the lock, and yields this machine's name for the heartbeat, or an empty string where there are no locks.

    The lock is shared, so that it never keeps a job from starting.
    """
    machine = ""
    with ExitStack() as stack:
        if not access.is_remote(run):
            with suppress(OSError):
                (run / FOLDER).mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((run / FOLDER / LOCK).open("a+")), fcntl.LOCK_SH)
                machine = _this_machine()
        yield machine


def has_died(run: Path, heartbeat: Heartbeat) -> bool:
    """Returns whether the lock proves that the job is gone. Locks need not reach other machines."""
    if heartbeat.machine == _this_machine() and not access.is_remote(run):
        for mode in ("r+b", "rb"):  # NFS locks only a file that is open for writing, which this user may not do.
            with suppress(OSError), (run / FOLDER / LOCK).open(mode) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
    return False


def _this_machine() -> str:
    return temporary.machine().decode(errors="replace")
