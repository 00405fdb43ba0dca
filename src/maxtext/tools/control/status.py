"""Finds out how a run is doing.

A job counts as alive only once it is seen to write, as this machine's clock need not agree with the job's.
"""

import json
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from maxtext.checkpoint import manifest
from maxtext.errors import InputError, note
from maxtext.metrics import records
from maxtext.metrics.mirror import PERIOD_SECONDS as UPLOAD_SECONDS
from maxtext.metrics.records import DIVERGED, FAILED, FINISHED, STARTED, STOPPED
from maxtext.monitoring import heartbeat
from maxtext.monitoring.heartbeat import RUNNING, SILENT, Heartbeat
from maxtext.storage import access, buckets, lease

SILENT_SECONDS = 20.0  # Ten heartbeats, or two renewals of a lease.
POLL_SECONDS, PATIENT_SECONDS = 0.25, 5.0
TAIL_BYTES = 2**19
KILLED = "its process is gone, and did not say why. It may have been killed."


def status_of(run: Path) -> Heartbeat:
    """Returns a run's status. Unless the run has ended, this waits for a sign of life."""
    found = heartbeat.read(run)
    found = after(run, found) if found else _without_heartbeat(run)
    if not found.activity:  # The metrics can be newer than a killed job's heartbeat.
        logged = _logged(run, found.steps)
        if logged and (found.step is None or (logged["step"], found.loss is None) > (found.step, False)):
            found = found.model_copy(update=logged)
    return found


def after(run: Path, last: Heartbeat) -> Heartbeat:
    """Returns the heartbeat that follows `last`. If none comes, the run is silent and has no activity."""
    if last.status not in (RUNNING, SILENT):
        return last
    wait_until(lambda: heartbeat.has_died(run, last) or heartbeat.read(run) not in (last, None), SILENT_SECONDS)
    died = heartbeat.has_died(run, last)  # First, as a job that ends writes before it releases the lock.
    if (found := heartbeat.read(run)) and found != last:
        return found
    message = KILLED if died else _no_sign(SILENT_SECONDS)
    return last.model_copy(update={"status": SILENT, "message": message, "activity": "", "activity_seconds": 0})


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Returns whether the condition came true in time."""
    began, noted = time.monotonic(), False
    while not condition():
        if (waited := time.monotonic() - began) > seconds:
            return False
        if waited > PATIENT_SECONDS and not noted:
            note(f"waiting up to {seconds:.0f} s for a sign of life")
            noted = True
        time.sleep(POLL_SECONDS)
    return True


def _no_sign(seconds: float) -> str:
    return f"it has given no sign of life for {seconds:.0f} s. Its host may be gone, or cut off from the run's folder."


def _without_heartbeat(run: Path) -> Heartbeat:
    """Works out the status of a run that 0.1.0 wrote, from its records, its lease and its checkpoints."""
    newest, holder = manifest.newest_step(run / "checkpoints"), lease.holder_of(run)
    recorded, message = records.status_of(run)
    if not (recorded or newest or holder):
        raise InputError(f"No run has started in {run}. Give BASE_OUTPUT_DIRECTORY/RUN_NAME, or wait for its job.")
    settings = records.settings_of(run) or (manifest.verified(newest)["settings"] if newest else {})
    steps, saved = settings.get("steps"), int(newest.name) if newest else None
    last = _logged(run, steps).get("step", saved)

    if holder and (recorded in ("", STARTED) or not _lease_is_dead(run, holder)):
        status, message = _by_lease(run, holder)
    elif recorded in (DIVERGED, FAILED):
        status = FAILED
    elif recorded == FINISHED or (saved is not None and saved + 1 == steps):
        status = FINISHED
    elif recorded == STOPPED or (saved is not None and saved == last):
        status, message = STOPPED, message or "it saved its last step, and did not record why it ended."
    elif newest:  # A job with checkpoints has a lease while it runs.
        status, message = SILENT, "it ended without saving its last steps, and did not record why."
    else:
        status, message = _by_metrics(run)
    return Heartbeat(
        status=status, message=message, step=last, steps=steps, checkpoint=saved, host=holder.get("host", "")
    )


def _lease_is_dead(run: Path, holder: dict[str, Any]) -> bool:
    return holder.get("host") == socket.gethostname() and heartbeat.is_unlocked(run / lease.LOCK)


def _by_lease(run: Path, holder: dict[str, Any]) -> tuple[str, str]:
    """Returns the status of a run that has a lease, which a job renews only while it lives."""
    if _lease_is_dead(run, holder):
        return SILENT, KILLED
    if not wait_until(lambda: lease.holder_of(run) != holder, SILENT_SECONDS):
        return SILENT, _no_sign(SILENT_SECONDS)
    if lease.holder_of(run):
        return RUNNING, ""
    ended = _without_heartbeat(run)
    return ended.status, ended.message


def _by_metrics(run: Path) -> tuple[str, str]:
    """Returns the status of a run without a lease, whose only sign of life is that its metrics grow."""
    earlier = _tail(run / records.METRICS)
    seconds = SILENT_SECONDS + (UPLOAD_SECONDS if access.is_remote(run) else 0)
    if wait_until(lambda: _tail(run / records.METRICS) != earlier, seconds):
        return RUNNING, ""
    return SILENT, _no_sign(seconds)


def _logged(run: Path, steps: int | None) -> dict[str, Any]:
    """Returns a heartbeat's figures from the last of the run's metrics, if it has any."""
    recent = []
    for line in _tail(run / records.METRICS).splitlines():
        with suppress(ValueError, TypeError):  # The first and the last line can be incomplete.
            if "perf/total_tokens" in (record := dict(json.loads(line))):
                recent.append(record)
    if not recent:
        return {}
    last, devices = recent[-1], records.read_status(run).get("devices", 1)
    tokens_left = ((steps or 0) - 1 - last["step"]) * last["perf/per_device_tokens"] * devices
    return heartbeat.figures(recent[-heartbeat.RECENT_STEPS :], devices, last["perf/total_tokens"] + tokens_left)


def _tail(file: Path) -> bytes:
    return buckets.tail(file, TAIL_BYTES) if access.is_file(file) else b""
