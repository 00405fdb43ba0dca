"""Passes requests to a job as empty files in its run's folder.

A file's name says which start of the run it is for, so a request that is left over never reaches a later one.
"""

import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from maxtext.metrics.records import replace
from maxtext.monitoring.heartbeat import FOLDER
from maxtext.storage import access

SAVE, STOP = "save", "stop"
NAME = re.compile(rf"({SAVE}|{STOP})-([0-9a-f]+)-([0-9a-f]+)")


class Request(NamedTuple):
    action: str
    job: str
    token: str

    @property
    def name(self) -> str:
        return "-".join(self)


def send(run: Path, action: str, job: str) -> Request:
    """Leaves a request for the job whose heartbeat has this name."""
    request = Request(action, job, uuid.uuid4().hex)
    replace(run / FOLDER / request.name, b"")
    return request


def waiting(run: Path) -> list[Request]:
    """Returns the requests in a run's folder, for any job."""
    return [Request(*found.groups()) for file in access.children(run / FOLDER) if (found := NAME.fullmatch(file.name))]


def remove(run: Path, request: Request) -> None:
    """Removes a request if it can. One that stays does no harm."""
    with suppress(Exception):  # The clients raise many kinds.
        (run / FOLDER / request.name).unlink()
