"""Finds out how a run is doing.

A job counts as alive only once it is seen to write, as this machine's clock need not agree with the job's.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from maxtext.checkpoint import manifest
from maxtext.errors import InputError, note
from maxtext.metrics import records
from maxtext.metrics.records import DIVERGED, FAILED, FINISHED, STOPPED
from maxtext.monitoring import heartbeat
from maxtext.monitoring.heartbeat import RUNNING, SILENT, Heartbeat
from maxtext.storage import lease

SILENT_SECONDS = 20.0  # Ten heartbeats.
POLL_SECONDS, QUIET_SECONDS = 0.25, 5.0  # A wait that is longer than the second gets a note.
KILLED = "its process is gone, and did not say why. It may have been killed."
NO_SIGN = "it has given no sign of life for {:.0f} s. Its host may be gone, or cut off from the run's folder."


def status_of(run: Path) -> Heartbeat:
    """Returns a run's status. Unless the run has ended, this waits for a sign of life."""
    found = heartbeat.read(run)
    found = after(run, found) if found else _without_heartbeat(run)
    if not found.activity:  # The metrics can say more than the heartbeat of a job that was killed, or took no step.
        recent = records.last_steps(run)
        if found.account:
            found = found.model_copy(update={"account": found.account.with_later_steps(recent)})
        logged = _logged(run, recent, found.steps)
        if logged and (found.step is None or found.loss is None or logged["step"] > found.step):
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
    message = KILLED if died else NO_SIGN.format(SILENT_SECONDS)
    return last.model_copy(update={"status": SILENT, "message": message, "activity": "", "activity_seconds": 0})


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Returns whether the condition came true in time."""
    began, noted = time.monotonic(), False
    while not condition():
        if (waited := time.monotonic() - began) > seconds:
            return False
        if waited > QUIET_SECONDS and not noted:
            note(f"waiting up to {seconds:.0f} s for a sign of life")
            noted = True
        time.sleep(POLL_SECONDS)
    return True


def _without_heartbeat(run: Path) -> Heartbeat:
    """Works out a status from a run's records, lease and checkpoints, as for a copy without hidden files."""
    newest, (status, message) = manifest.newest_step(run / "checkpoints"), records.status_of(run)
    if not (status or newest):
        raise InputError(f"No run has started in {run}. Give BASE_OUTPUT_DIRECTORY/RUN_NAME, or wait for its job.")
    settings = records.settings_of(run) or (manifest.verified(newest)["settings"] if newest else {})
    steps, saved = settings.get("steps"), int(newest.name) if newest else None
    if lease.is_held(run):
        status, message = RUNNING, ""
    elif status == DIVERGED:
        status = FAILED
    elif status not in (STOPPED, FAILED, FINISHED):
        is_done = saved is not None and saved + 1 == steps
        status, message = (FINISHED, "") if is_done else (SILENT, "it has no heartbeat, and no record of its end.")
    return Heartbeat(status=status, message=message, step=saved, steps=steps, checkpoint=saved)


def _logged(run: Path, recent: list[dict[str, Any]], steps: int | None) -> dict[str, Any]:
    """Returns a heartbeat's figures from the last of the run's metrics, if it has any."""
    if not recent:
        return {}
    last, devices = recent[-1], records.read_status(run).get("devices", 1)
    tokens_left = ((steps or 0) - 1 - last["step"]) * last["perf/per_device_tokens"] * devices
    return heartbeat.figures(recent[-heartbeat.RECENT_STEPS :], devices, last["perf/total_tokens"] + tokens_left)
