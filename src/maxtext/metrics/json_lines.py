"""`metrics_file`: one flat JSON object a step."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maxtext.configs.files import user_path
from maxtext.configs.schema import Run
from maxtext.errors import InputError, accessing
from maxtext.metrics.report import Record, Writer


@contextmanager
def json_lines(config: Run, first_step: int) -> Iterator[Writer]:
    """A resumed run first drops the records of the steps that it will repeat."""
    path = user_path(config.metrics_file)
    with accessing(f"metrics_file={config.metrics_file}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0)  # noqa: SIM115
    last_step, on_disk = None, path.is_file()

    def write(step: int, record: Record) -> None:
        nonlocal last_step
        if step == last_step and on_disk:  # One write continues the last line, so it is whole at every moment.
            put(f", {json.dumps(record)[1:]}\n".encode(), replaced=b"}\n")
        else:
            put(f"{json.dumps({'step': step, 'run_name': config.run_name, **record})}\n".encode())
        last_step = step

    def put(data: bytes, replaced: bytes = b"") -> None:
        start = file.seek(-len(replaced), os.SEEK_CUR) if on_disk else 0
        if file.write(data) < len(data) and on_disk:  # A disk that fills takes a part, and reports nothing.
            file.seek(start)
            file.truncate(start + file.write(replaced))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    with file:
        if on_disk:
            end, last_step = _records_to_keep(path, first_step, config.run_name)
            file.seek(file.truncate(end))
        yield write


def _records_to_keep(path: Path, first_step: int, run_name: str) -> tuple[int, int | None]:
    """Where the last whole record of a step before `first_step` ends, and that step."""
    kept: tuple[int, int | None] = 0, None
    with path.open("rb") as file:
        start = file.readline(2**20).strip()
        if start and not (b'"step"' in start or b'{"step"'.startswith(start)):
            raise InputError(f"metrics_file={path} holds something other than metrics. Give another path.")
        file.seek(0)
        while first_step and (line := file.readline()).endswith(b"\n"):
            step, name = -1, run_name
            with suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                step, name = int(record["step"]), record["run_name"]
            if name != run_name:
                raise InputError(f"metrics_file={path} holds the records of the run {name}. Give another path.")
            if step >= first_step:
                break
            kept = file.tell(), step if line.endswith(b"}\n") else None
    return kept
