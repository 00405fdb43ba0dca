"""Writes `metrics_file`: one flat JSON object for each step, with the name of the run that owns the file."""

import codecs
import errno
import io
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filelock

from maxtext.configs.schema import Run
from maxtext.errors import InputError, brief, cause, is_retryable, note, warn
from maxtext.metrics.report import TIME, Record, Writer
from maxtext.storage import access
from maxtext.storage.paths import user_path

MAX_LINE_BYTES = 2**24
END = b"}\n"


class KeptRecords(NamedTuple):
    """The part of a metrics file that a starting run keeps."""

    end: int = 0  # The offset at which the last record that stays ends.
    step: int | None = None  # That record's step, if more can be added to it.
    dropped: int = 0  # The number of complete records after it.


@contextmanager
def json_lines(config: Run, first_step: int) -> Iterator[Writer]:
    """Yields a writer to metrics_file. A resumed run first drops the records of the steps that it will repeat."""
    path = user_path(config.metrics_file)
    file = access.with_retries(f"metrics_file={path}", lambda: MetricsFile(path, config.run_name, first_step))
    with closing(file):
        yield file.write


class MetricsFile:
    """A metrics file that is open for appending. After a transient failure, records wait for the next write."""

    def __init__(self, path: Path, run_name: str, first_step: int, in_run: bool = False) -> None:
        """`in_run` says that the file is in the run's folder. It is then the run's even if the folder was renamed."""
        self.owner = None if in_run else run_name
        self.path, self.run_name, self.unsent, self.failing = path, run_name, b"", False
        self.replaced = b""  # What the file has from `start` on.
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file = open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0)  # noqa: SIM115
        try:
            self.on_disk = os.path.isfile(self.file.fileno())  # And not a pipe or a terminal.
            self.start, self.last_step, _ = self._drop_records_from(first_step) if self.on_disk else KeptRecords()
        except BaseException:
            self.file.close()
            raise

    def write(self, step: int, record: Record) -> None:
        if step == self.last_step and self.on_disk:
            # One write continues the last line, so the line is always complete.
            if not self.unsent:
                self.start, self.replaced = self.start - len(END), END
            self.unsent = self.unsent.removesuffix(END) + f", {json.dumps(record)[1:]}\n".encode()
        else:
            self.unsent += f"{json.dumps(_new_record(step, self.run_name) | record)}\n".encode()
        self.last_step = step
        with self._tolerating_transient_errors():
            self._send()

    def close(self) -> None:
        with self._tolerating_transient_errors(), self.file:  # A mounted bucket uploads now.
            if self.failing:
                self.failing = False
                self._send()

    def _send(self) -> None:
        """Writes all unsent bytes. If the disk takes only a part, it puts back what the file had."""
        if self.on_disk:
            self.file.seek(self.start)
        if self.file.write(self.unsent) < len(self.unsent) and self.on_disk:
            self.file.seek(self.start)  # A disk that fills takes a part, and reports nothing.
            self.file.truncate(self.start + self.file.write(self.replaced))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))
        self.start, self.unsent, self.replaced, self.failing = self.start + len(self.unsent), b"", b"", False

    @contextmanager
    def _tolerating_transient_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not (self.on_disk and is_retryable(error)):
                raise
            if not self.failing:
                warn(f"metrics_file={self.path}: {cause(error)}. It lacks the newest records until a write succeeds.")
            self.failing = True

    def _drop_records_from(self, first_step: int) -> KeptRecords:
        """Locks the file, and truncates it after the last record before `first_step`."""
        if not try_lock(self.file.fileno()):
            raise InputError(f"Another job is writing metrics_file={self.path}. Give another path.")
        with self.path.open("rb") as file:
            kept = records_to_keep(file, self.path, first_step, self.owner)
        if kept.dropped and not kept.end:  # No checkpoint says that they are this run's, and not a namesake's.
            copy = self.path.with_name(f"{self.path.name}.{datetime.now():%Y-%m-%d-%H%M%S-%f}")
            shutil.copyfile(self.path, copy)
            name = self.path if self.owner is None else "metrics_file"
            note(f"{name} starts again. Its {kept.dropped} record(s) are kept beside it, in {copy.name}")
        self.file.truncate(kept.end)
        return kept


def try_lock(descriptor: int) -> bool:
    """Locks an open metrics file until it is closed. Returns False if another job holds the lock."""
    try:
        return filelock.lock_descriptor(descriptor, blocking=False)
    except OSError:  # A mount without locks.
        return True


def records_to_keep(file: BinaryIO, path: Path, first_step: int, run_name: str | None) -> KeptRecords:
    """Finds the records before `first_step`. Refuses another run's file, or one with other content after them."""
    kept, end, seen, foreign = KeptRecords(), 0, False, False
    while line := file.readline(MAX_LINE_BYTES):
        end += len(line)
        text = line.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")  # A crash can leave zeros.
        step, name = _step_and_name(text)
        if step is not None and run_name not in (None, name):
            raise InputError(f"metrics_file={path} holds the records of the run {brief(name)}. Give another path.")
        if step is None:
            foreign |= bool(text) and not _is_partial_record(text, run_name, seen)
        elif step < first_step and line.endswith(b"\n") and not kept.dropped:
            kept, foreign = KeptRecords(end, step if line.endswith(END) else None), False
        else:
            kept = kept._replace(dropped=kept.dropped + 1)
        seen |= step is not None
        if foreign and not seen:
            break
    if foreign:
        raise InputError(f"metrics_file={path} holds something other than metrics. Give another path.")
    return kept


def lines_from(path: Path, first_step: int) -> bytes:
    """Returns the records of a local metrics file from `first_step` on."""

    def read() -> bytes:
        with path.open("rb") as file:
            file.seek(records_to_keep(file, path, first_step, None).end)
            return file.read()

    return access.with_retries(path, read)


def with_additions(
    content: bytes, path: Path, run_name: str, additions: Mapping[int, Record], in_run: bool = False
) -> bytes:
    """Returns a file's content with more metrics for some steps. A step that has no record gets one, in order."""
    end = records_to_keep(io.BytesIO(content), path, sys.maxsize, None if in_run else run_name).end
    lines = (line.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r") for line in content[:end].split(b"\n"))
    records = {step: line for line in lines if (step := _step_and_name(line)[0]) is not None}
    for step, record in additions.items():
        earlier = json.loads(records[step]) if step in records else _new_record(step, run_name)
        records[step] = json.dumps(earlier | record).encode()
    return b"".join(records[step] + b"\n" for step in sorted(records))


def _new_record(step: int, run_name: str) -> dict[str, object]:
    """Returns the entries with which every line begins. A training step replaces the time with that of its end."""
    return {"step": step, "run_name": run_name, TIME: time.time()}


def _step_and_name(text: bytes) -> tuple[int | None, str]:
    """Returns the step and the run name of a record. The step is None for a line that is no record."""
    with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
        record = json.loads(text)
        return int(record["step"]), record["run_name"]
    return None, ""


def _is_partial_record(text: bytes, run_name: str | None, after_a_record: bool) -> bool:
    """Returns whether a line is the start of one of this run's records, as a kill leaves it. None means any run."""
    text = re.sub(rb"\d+", b"0", text, count=1)
    if run_name is None:  # In the run's folder, one record shows that the file is ours.
        start = b'{"step": 0, "run_name": '
        return after_a_record or start.startswith(text) or text.startswith(start)
    start = json.dumps({"step": 0, "run_name": run_name})[:-1].encode()
    torn = after_a_record and text.startswith(b'{"step": 0') and not text.endswith(b"}")
    return torn or start.startswith(text) or text.startswith(start)
