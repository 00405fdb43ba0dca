"""`metrics_file`: one flat JSON object a step. Each has its run's name, which tells whose file it is."""

import codecs
import errno
import fcntl
import io
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

from maxtext.configs.files import user_path
from maxtext.configs.schema import Run
from maxtext.errors import InputError, brief, cause, is_retryable, note, warn
from maxtext.metrics.report import Record, Writer
from maxtext.storage import access

MAX_LINE_BYTES = 2**24
END = b"}\n"


class Kept(NamedTuple):
    end: int = 0  # Of the last record that stays.
    step: int | None = None  # That record's, if more can be added to it.
    dropped: int = 0  # The whole records after it.


@contextmanager
def json_lines(config: Run, first_step: int) -> Iterator[Writer]:
    """A resumed run first drops the records of the steps that it will repeat."""
    path = user_path(config.metrics_file)
    file = access.with_retries(f"metrics_file={path}", lambda: File(path, config.run_name, first_step))
    with closing(file):
        yield file.write


class File:
    """What a mount does not take for a while waits in `unsent`, and goes with the next record."""

    def __init__(self, path: Path, run_name: str, first_step: int, in_run: bool = False) -> None:
        """A file `in_run`'s own folder is the run's under any name, as a folder can be renamed."""
        self.owner = None if in_run else run_name
        self.path, self.run_name, self.unsent, self.failing = path, run_name, b"", False
        self.replaced = b""  # What the file has from `start` on.
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file = open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0)  # noqa: SIM115
        try:
            self.on_disk = os.path.isfile(self.file.fileno())  # And not a pipe or a terminal.
            self.start, self.last_step, _ = self._cut_back(first_step) if self.on_disk else Kept()
        except BaseException:
            self.file.close()
            raise

    def write(self, step: int, record: Record) -> None:
        if step == self.last_step and self.on_disk:  # One write continues the last line, so it is always whole.
            if not self.unsent:
                self.start, self.replaced = self.start - len(END), END
            self.unsent = self.unsent.removesuffix(END) + f", {json.dumps(record)[1:]}\n".encode()
        else:
            self.unsent += f"{json.dumps({'step': step, 'run_name': self.run_name, **record})}\n".encode()
        self.last_step = step
        with self._unless_passing():
            self._send()

    def close(self) -> None:
        with self._unless_passing(), self.file:  # A mounted bucket uploads now.
            if self.failing:
                self.failing = False
                self._send()

    def _send(self) -> None:
        if self.on_disk:
            self.file.seek(self.start)
        if self.file.write(self.unsent) < len(self.unsent) and self.on_disk:
            self.file.seek(self.start)  # A disk that fills takes a part, and reports nothing.
            self.file.truncate(self.start + self.file.write(self.replaced))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))
        self.start, self.unsent, self.replaced, self.failing = self.start + len(self.unsent), b"", b"", False

    @contextmanager
    def _unless_passing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not (self.on_disk and is_retryable(error)):
                raise
            if not self.failing:
                warn(f"metrics_file={self.path}: {cause(error)}. It lacks the newest records until a write succeeds.")
            self.failing = True

    def _cut_back(self, first_step: int) -> Kept:
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"Another job is writing metrics_file={self.path}. Give another path.") from error
        except OSError:
            pass  # A mount without locks.
        with self.path.open("rb") as file:
            kept = records_to_keep(file, self.path, first_step, self.owner)
        if kept.dropped and not kept.end:  # No checkpoint says that they are this run's, and not a namesake's.
            copy = self.path.with_name(f"{self.path.name}.{datetime.now():%Y-%m-%d-%H%M%S-%f}")
            shutil.copyfile(self.path, copy)
            name = self.path if self.owner is None else "metrics_file"
            note(f"{name} starts again. Its {kept.dropped} record(s) are kept beside it, in {copy.name}")
        self.file.truncate(kept.end)
        return kept


def records_to_keep(file: BinaryIO, path: Path, first_step: int, run_name: str | None) -> Kept:
    """Those before `first_step`. It refuses another's file, and one whose rest holds anything but this run's."""
    kept, end, seen, stranger = Kept(), 0, False, False
    while line := file.readline(MAX_LINE_BYTES):
        end += len(line)
        text = line.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")  # A crash can leave zeros.
        step, name = _step_and_name(text)
        if step is not None and run_name not in (None, name):
            raise InputError(f"metrics_file={path} holds the records of the run {brief(name)}. Give another path.")
        if step is None:
            stranger |= bool(text) and not _cut_short(text, run_name, seen)
        elif step < first_step and line.endswith(b"\n") and not kept.dropped:
            kept, stranger = Kept(end, step if line.endswith(END) else None), False
        else:
            kept = kept._replace(dropped=kept.dropped + 1)
        seen |= step is not None
        if stranger and not seen:
            break
    if stranger:
        raise InputError(f"metrics_file={path} holds something other than metrics. Give another path.")
    return kept


def with_additions(
    content: bytes, path: Path, run_name: str, additions: Mapping[int, Record], in_run: bool = False
) -> bytes:
    """A whole file, in which these steps have more in their records. One that has no record gets it, in its place."""
    end = records_to_keep(io.BytesIO(content), path, sys.maxsize, None if in_run else run_name).end
    lines = (line.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r") for line in content[:end].split(b"\n"))
    records = {step: line for line in lines if (step := _step_and_name(line)[0]) is not None}
    for step, record in additions.items():
        earlier = json.loads(records[step]) if step in records else {"step": step, "run_name": run_name}
        records[step] = json.dumps(earlier | record).encode()
    return b"".join(records[step] + b"\n" for step in sorted(records))


def _step_and_name(text: bytes) -> tuple[int | None, str]:
    with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
        record = json.loads(text)
        return int(record["step"]), record["run_name"]
    return None, ""


def _cut_short(text: bytes, run_name: str | None, after_a_record: bool) -> bool:
    """Whether it is the start of one of this run's records, as a kill leaves it. None stands for any name."""
    if run_name is None:  # In the run's folder, one record shows that the file is ours.
        text, start = re.sub(rb"\d+", b"0", text, count=1), b'{"step": 0, "run_name": '
        return after_a_record or start.startswith(text) or text.startswith(start)
    text, start = re.sub(rb"\d+", b"0", text, count=1), json.dumps({"step": 0, "run_name": run_name})[:-1].encode()
    torn = after_a_record and text.startswith(b'{"step": 0') and not text.endswith(b"}")
    return torn or start.startswith(text) or text.startswith(start)
