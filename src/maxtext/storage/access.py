"""Queries disks and buckets, and tells a path that is absent from a store that does not answer.

The `exists`, `is_dir`, `is_file` and `glob` of pathlib and fsspec treat a failed request as an absent path. These
functions retry it and then raise `Unavailable`, so no decision rests on a failure.
"""

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, TypeVar

from maxtext.errors import Unavailable, accessing, note

T = TypeVar("T")
ABSENT = FileNotFoundError, NotADirectoryError
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 10.0  # Seconds.
retry_seconds = 90.0  # Loading a config sets this to storage_retry_seconds.
_retries_allowed = ContextVar("retries_allowed", default=True)


def is_remote(path: Path) -> bool:
    return "://" in str(path)


def client(path: Any) -> tuple[Any, str]:
    """Returns the fsspec client of a bucket's path, and the path as that client takes it."""
    return path.fs, path.path


def retry_limit() -> float:
    """Returns the seconds for which the calling thread retries a storage operation."""
    return retry_seconds if _retries_allowed.get() else 0.0


@contextmanager
def without_retries() -> Iterator[None]:
    """Gives each storage operation of the calling thread one attempt. Other threads still retry."""
    token = _retries_allowed.set(False)
    try:
        yield
    finally:
        _retries_allowed.reset(token)


def with_retries(what: object, action: Callable[[], T]) -> T:
    """Calls `action` until it has no retryable failure, or until the retry limit has passed.

    Errors are translated by `accessing(what)`. That and tenacity both cost more than a read from a disk's cache, so
    neither is used until the first attempt has failed.
    """

    def attempt() -> T:
        try:
            return action()
        except Exception:
            with accessing(what):
                raise

    deadline = time.monotonic() + retry_limit()
    try:
        return attempt()
    except Unavailable as error:
        if time.monotonic() >= deadline:
            raise
        note(f"{error.problem}. Trying again for up to {retry_limit():g} s")
    return retrying(Unavailable, deadline)(attempt)


def retrying(
    errors: type[Exception], deadline: float, agree: Callable[[bool], bool] = bool
) -> Callable[[Callable[[], T]], T]:
    """Returns a function that runs an action again after each of `errors`, until `time.monotonic()` is `deadline`.

    Pauses grow, and are random so that hosts spread out. Hosts that must give up together pass `agree`, which turns
    each one's decision to stop into the common one.
    """
    import tenacity  # Imported here, as it would slow down the start of every command.

    backoff = tenacity.wait_random_exponential(FIRST_PAUSE, max=LONGEST_PAUSE, min=FIRST_PAUSE / 2)
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(errors),
        wait=lambda state: min(backoff(state), max(deadline - time.monotonic(), 0)),
        stop=lambda state: agree(time.monotonic() >= deadline),
        reraise=True,
    )


def kind(path: Path) -> Literal["file", "folder"] | None:
    """Returns what is at a path, or None if it is absent. Anything that is not a folder counts as a file."""

    def is_directory() -> bool:
        if is_remote(path):
            filesystem, key = client(path)
            return filesystem.info(key)["type"] == "directory"
        return stat.S_ISDIR(os.stat(path).st_mode)

    folder = _unless_absent(path, is_directory)
    if folder is None:
        return None
    return "folder" if folder else "file"


def exists(path: Path) -> bool:
    return kind(path) is not None


def is_file(path: Path) -> bool:
    return kind(path) == "file"


def is_folder(path: Path) -> bool:
    return kind(path) == "folder"


def children(folder: Path) -> list[Path]:
    """Returns a folder's entries, sorted. A folder that is absent has none."""

    def names() -> list[str]:
        if not is_remote(folder):
            return os.listdir(folder)
        filesystem, key = client(folder)
        prefix = key.rstrip("/") + "/"
        return [name[len(prefix) :].strip("/") for name in filesystem.ls(prefix, False) if name.startswith(prefix)]

    return [folder / name for name in sorted(set(_unless_absent(folder, names) or ())) if name]


def read(path: Path) -> bytes | None:
    """Returns a file's bytes, or None if it is absent. It makes one request, so no writer can interleave."""

    def content() -> bytes:
        if not is_remote(path):
            return path.read_bytes()
        filesystem, key = client(path)
        return filesystem.cat_file(key)

    return _unless_absent(path, content)


def _unless_absent(path: Path, action: Callable[[], T]) -> T | None:
    def attempt() -> T | None:
        try:
            return action()
        except ABSENT:
            return None

    return with_retries(path, attempt)
