"""Shows a run's status, or asks it to save or stop and waits until it has."""

import time
from datetime import UTC, datetime
from pathlib import Path

from maxtext.errors import InputError, RunError, note
from maxtext.metrics.records import FINISHED, STOPPED
from maxtext.monitoring import requests
from maxtext.monitoring.goodput import duration
from maxtext.monitoring.heartbeat import RUNNING, Heartbeat
from maxtext.monitoring.requests import SAVE, Request
from maxtext.runtime.watchdog import IDLE, TRAINING
from maxtext.storage import lease
from maxtext.storage.outputs import check_json_report, write_report
from maxtext.storage.paths import user_path
from maxtext.tools.control import status

STATUS = "status"
IDLE_SECONDS = 10.0  # A Job's program can take any time to go on, so the command waits no longer for it.
UNSEEN_SECONDS = 60.0  # A request that the job has not seen by then is withdrawn.
INTERNAL = {"machine", "job", "saves", "requests"}  # A heartbeat's fields that report_file leaves out.


def control(folder: str, action: str, wait: bool, report_file: str) -> None:
    """Carries out an action, and shows the status that the run has after it."""
    check_json_report("control", report_file)
    run = user_path(folder)
    found = status.status_of(run)
    try:
        if action != STATUS:
            _check_request(run, action, found)
            request = requests.send(run, action, found.job)
            note(f"asked {run} to {action}")
            if wait:
                found = _answered(run, request, found)
                print(_result(request, found))
        print(*map(_printable, _described(found)), sep="\n")
    finally:
        if report_file:
            write_report(user_path(report_file), found.model_dump_json(indent=2, exclude=INTERNAL) + "\n")


def _check_request(run: Path, action: str, found: Heartbeat) -> None:
    if found.status != RUNNING:
        raise InputError(f"Only a running job can {action}, and {run} is not one. Its status is {_headline(found)}")
    if not found.job:
        raise InputError(f"The job of {run} writes no heartbeat, so it takes no requests. SIGTERM saves and ends it.")
    if action == SAVE and not found.saves:
        raise InputError(f"{run} cannot save, as its job has enable_checkpointing=false.")


def _answered(run: Path, request: Request, found: Heartbeat) -> Heartbeat:
    """Waits until the job has carried out a request or cannot, and returns its heartbeat of that moment."""
    asked = time.monotonic()
    while found.activity and found.job == request.job and found.requests.get(request.name) is None:
        if request.name in found.requests and found.activity == IDLE and found.activity_seconds > IDLE_SECONDS:
            return found
        if request.name not in found.requests and time.monotonic() > asked + UNSEEN_SECONDS:
            requests.remove(run, request)
            raise RunError(f"The job has not seen the request in {UNSEEN_SECONDS:g} s. Check that it may list {run}.")
        earlier, found = found, status.after(run, found)
        if found.activity and found.status != earlier.status:
            note(f"the run is {_headline(found)}")
    if found.status == STOPPED:  # The run can be started again once its job has let go of the folder.
        status.wait_until(lambda: not lease.holder_of(run), lease.RELEASE_SECONDS)
    return found


def _result(request: Request, found: Heartbeat) -> str:
    """Returns what became of a request, and raises if it was not carried out."""
    if found.job != request.job:
        raise RunError(f"The run started again before it could {request.action}. Ask again.")
    if (step := found.requests.get(request.name)) is not None:
        return f"Saved step {step}."
    if found.activity == IDLE:
        return f"The run will {request.action} when its program takes the next step."
    if found.status in (STOPPED, FINISHED):
        saved = found.checkpoint is not None and found.checkpoint == found.step
        if request.action == SAVE and saved:
            return f"Saved step {found.step}."
        if request.action != SAVE and found.status == FINISHED:
            return "The run finished before it could stop."
        if request.action != SAVE:
            return f"Saved step {found.step}, and stopped." if saved else "Stopped, without a new checkpoint."
    raise RunError(f"The run did not {request.action}. Its status is {_headline(found)}")


def _headline(found: Heartbeat) -> str:
    return _printable(f"{found.status}: {found.message}" if found.message else f"{found.status}.")


def _described(found: Heartbeat) -> list[str]:
    """Returns the lines that show a status, of which the first begins with its name."""
    lines = [_headline(found) if found.message else found.status]
    if found.status == RUNNING and found.activity:
        brief_wait = found.activity == TRAINING and found.activity_seconds < 1 + 2 * (found.step_seconds or 0)
        lines[0] += f": {found.activity}" + ("" if brief_wait else f", for {duration(found.activity_seconds)}")
    if found.step is not None:
        done = f" ({found.step + 1:,} of {found.steps:,} done)" if found.steps else ""
        lines.append(f"  step        {found.step}{done}")
    if found.loss is not None:
        lines.append(f"  loss        {found.loss:.4f}")
    if found.tokens_per_second:
        lines.append(f"  speed       {found.tokens_per_second:,.0f} tokens/s, {found.step_seconds:.3g} s a step")
    if found.seconds_left:
        lines.append(f"  time left   {duration(found.seconds_left)}")
    if found.checkpoint is not None:
        lines.append(f"  checkpoint  {found.checkpoint}")
    if found.time:
        lines.append(
            f"  last heard  {datetime.fromtimestamp(found.time, UTC):%Y-%m-%d %H:%M:%S} UTC, from {found.host}"
        )
    if found.slow_host:
        lines.append(f"  slow data   {found.slow_host}")
    if found.account:
        lines += [f"  {line}" for line in found.account.lines()]
    return lines


def _printable(text: str) -> str:
    """Returns the text without the characters that a terminal would act on, as a message can quote the data."""
    return "".join(character if character.isprintable() else " " for character in text)
