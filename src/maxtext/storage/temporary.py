"""Makes hidden folders for files that are still being written, and removes those that a killed job left.

The writer locks a file in its folder, which names its machine. On that machine, a free lock proves that the writer is
dead. Locks need not reach other machines, so those wait until nothing in the folder has changed for a day.

This calls `flock` itself. The sweep must read the file before it tries the lock, and must never create or empty it,
while filelock treats a lock file as its own.
"""

import fcntl
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from maxtext.storage import access

PREFIX, WRITER = ".partial-", ".writer"
ABANDONED_SECONDS = 24 * 3600


@contextmanager
def temporary_path(parent: Path, name: str) -> Iterator[Path]:
    """Yields an unused path that ends in `name`, on the disk of `parent`. Anything left there is then removed."""

    def make() -> Path:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))

    sweep(parent, name)
    folder = access.with_retries(parent, make)
    try:
        with access.with_retries(parent, lambda: (folder / WRITER).open("wb", buffering=0)) as mark:
            with suppress(OSError):  # A mount without locks. Only its age will then tell.
                fcntl.flock(mark, fcntl.LOCK_EX)
                mark.write(machine())
            yield folder / name
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def sweep(parent: Path, name: str) -> None:
    """Removes abandoned temporary folders before `name` is written. Any folder in doubt is left alone."""
    with suppress(OSError):
        for entry in os.listdir(parent):
            if re.fullmatch(rf"\{PREFIX}\w{{8}}", entry) and not (folder := parent / entry).is_symlink():
                with suppress(OSError):
                    if _abandoned(folder, name):
                        shutil.rmtree(folder, ignore_errors=True)


def _abandoned(folder: Path, name: str) -> bool:
    if WRITER in (entries := os.listdir(folder)):
        with (folder / WRITER).open("r+b") as mark:
            writer = mark.read(1024)  # First, as a writer that has not named its machine has yet to take the lock.
            if writer:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)  # This raises while the writer lives.
        if writer == machine():
            return True
    elif entries not in ([], [name]) and not re.fullmatch(rf"\{PREFIX}[0-9a-f]{{8}}", folder.name):
        return False  # Without the mark, only these forms are those of an earlier release.
    return all(time.time() - path.lstat().st_mtime > ABANDONED_SECONDS for path in (folder, *folder.rglob("*")))


@cache
def machine() -> bytes:
    """Identifies this machine. A pod keeps its host name when it moves, so Linux's boot id is added."""
    boot = access.read(Path("/proc/sys/kernel/random/boot_id"))
    return socket.gethostname().encode() + b" " + (boot or b"")
