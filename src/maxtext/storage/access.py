"""The one way to ask a disk or a bucket. A path is there, or absent, or the store gave no answer.

pathlib's and fsspec's own `exists`, `is_dir`, `is_file` and `glob` take the third for the second. Here it is tried
again, and then raises `Unavailable`, so nothing is ever decided on it.
"""

import os
import random
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from maxtext.errors import Unavailable, accessing, note

T = TypeVar("T")
ABSENT = FileNotFoundError, NotADirectoryError
LONGEST_PAUSE = 10.0
patience = 90.0  # Seconds. Loading a config sets it to storage_retry_seconds.


def is_remote(path: Path) -> bool:
    return "://" in str(path)


def with_retries(what: object, action: Callable[[], T]) -> T:
    """`action()`, again and again while it fails in a way that may pass. Its errors are those of `accessing(what)`."""
    deadline, waits = time.monotonic() + patience, None
    while True:
        try:
            try:
                return action()
            except Exception:
                with accessing(what):  # Only now, as it costs more than a read from a disk's cache.
                    raise
        except Unavailable as error:
            if time.monotonic() >= deadline:
                raise
            if waits is None:
                note(f"{error.problem}. Trying again for up to {patience:g} s")
                waits = pauses()
        time.sleep(min(next(waits), max(deadline - time.monotonic(), 0)))


def pauses() -> Iterator[float]:
    """Seconds between attempts. They grow, and differ between hosts."""
    pause = 0.25
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, LONGEST_PAUSE)


def kind(path: Path) -> Literal["file", "folder"] | None:
    """None: absent. Whatever is there and is no folder counts as a file."""

    def ask() -> bool:
        if is_remote(path):
            return _system(path).info(_key(path))["type"] == "directory"
        return stat.S_ISDIR(os.stat(path).st_mode)

    folder = _unless_absent(path, ask)
    return None if folder is None else "folder" if folder else "file"


def exists(path: Path) -> bool:
    return kind(path) is not None


def is_file(path: Path) -> bool:
    return kind(path) == "file"


def is_folder(path: Path) -> bool:
    return kind(path) == "folder"


def children(folder: Path) -> list[Path]:
    """Sorted. A folder that is absent has none."""

    def names() -> list[str]:
        if not is_remote(folder):
            return os.listdir(folder)
        prefix = _key(folder).rstrip("/") + "/"
        return [name[len(prefix) :].strip("/") for name in _system(folder).ls(prefix, False) if name.startswith(prefix)]

    return [folder / name for name in sorted(set(_unless_absent(folder, names) or ())) if name]


def read(path: Path) -> bytes | None:
    """None: absent. It is one request, so another writer cannot come between."""
    return _unless_absent(path, lambda: _system(path).cat_file(_key(path)) if is_remote(path) else path.read_bytes())


def _unless_absent(path: Path, action: Callable[[], T]) -> T | None:
    def attempt() -> T | None:
        try:
            return action()
        except ABSENT:
            return None

    return with_retries(path, attempt)


def _system(path: Any) -> Any:
    return path.fs


def _key(path: Any) -> str:
    return path.path
