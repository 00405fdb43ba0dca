"""Ways to read a data file, on a disk or in a bucket: in order, or a range at a time."""

import gzip
import io
import os
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from maxtext.configs import buckets
from maxtext.errors import InputError, accessing, brief

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".zst": zstd, ".zstd": zstd}
REQUESTS = 32  # In flight to a bucket.
T = TypeVar("T")
U = TypeVar("U")


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


@contextmanager
def opened(path: Path, mode: str, **options: Any) -> Iterator[Any]:
    library = COMPRESSIONS.get(path.suffix.lower())
    raw: Any
    with accessing(path), path.open("rb") if library else path.open(mode, **options) as raw:
        try:
            # A bucket's own file cannot read a line up to a limit.
            plain = io.BufferedReader(raw) if mode == "rb" and buckets.is_remote(path) else raw
            with library.open(plain, mode, **options) if library else plain as file:
                yield file
        except (gzip.BadGzipFile, zlib.error, zstd.ZstdError, EOFError) as error:
            kind = "gzip" if library is gzip else "zstd"
            raise InputError(f"{path} is not a whole {kind} file ({brief(error)}). Copy it again.") from error


class Unchanged:
    """Notices a local file that is written to after the run has taken its fingerprint."""

    def __init__(self, path: Path) -> None:
        self.path, self.stamp, self.remote = path, buckets.stamp(path), buckets.is_remote(path)

    def check(self) -> None:
        if not self.remote and buckets.stamp(self.path) != self.stamp:
            raise InputError(f"{self.path} has changed since the run began. Restore it, and run again.")


class Ranges:
    """Reads without mapping the file, so memory stays flat however much of it a run visits."""

    def __init__(self, path: Path) -> None:
        self.path: Any = path
        self.remote = buckets.is_remote(path)

    def read(self, start: int, size: int) -> bytes:
        try:
            if self.remote:
                data = self.path.fs.cat_file(self.path.path, start=start, end=start + size) if size else b""
            else:
                file = _descriptor(self)  # Held, so that it stays open during the read.
                data = os.pread(file.number, size, start)
        except Exception:
            with accessing(self.path):
                raise
        if len(data) < size:
            raise InputError(f"{self.path} ends before byte {start + size}. It is cut short, or has become shorter.")
        return data


@lru_cache(maxsize=256)
class _descriptor:
    def __init__(self, file: Ranges) -> None:
        self.number = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


def ahead(function: Callable[[T], U], items: Iterable[T], pool: Executor, depth: int) -> Iterator[U]:
    """As `map`, with the next `depth` results under way in the pool."""
    waiting: deque[Future[U]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()


def fetched(function: Callable[[T], U], items: Iterable[T], remote: bool) -> Iterator[U]:
    """As `map`, for a function that waits for a bucket if `remote`."""
    if not remote:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(REQUESTS) as pool:
        yield from ahead(function, items, pool, REQUESTS)
