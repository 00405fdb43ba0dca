"""Reads data files on a disk or in a bucket: in order, or a range at a time."""

import bz2
import gzip
import io
import lzma
import os
import sys
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from maxtext.errors import LOST_PEER, InputError, accessing, brief
from maxtext.storage import access, buckets

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".zst": zstd, ".zstd": zstd, ".xz": lzma, ".bz2": bz2}
ZSTD_OPTIONS = {zstd.DecompressionParameter.window_log_max: 31}  # The default refuses a file made with --long=31.
REQUESTS = 32  # The number in flight to a bucket.
REQUEST_BYTES = 2**23  # The size of one request, for a file that is read in order.
WATCH_SECONDS = 60
T = TypeVar("T")
U = TypeVar("U")


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


@contextmanager
def opened(path: Path, mode: str, **options: Any) -> Iterator[Any]:
    """Opens a file to read in order, and decompresses it. `mode` is rb, or rt with the `options` of a text file."""
    library = COMPRESSIONS.get(path.suffix.lower())
    unpacking = {"options": ZSTD_OPTIONS} if library is zstd else {}
    with accessing(path), stream(path) as plain:
        try:
            unpacked = library.open(plain, "rb", **unpacking) if library else plain
            with io.TextIOWrapper(unpacked, **options) if mode == "rt" else unpacked as file:
                yield file
        except (OSError, zlib.error, zstd.ZstdError, lzma.LZMAError, EOFError) as error:
            if not library or getattr(error, "errno", None):  # gzip and bz2 raise an OSError without a number.
                raise
            kind = {gzip: "gzip", zstd: "zstd", lzma: "xz", bz2: "bzip2"}[library]
            raise InputError(f"{path} is not a whole {kind} file ({brief(error)}). Copy it again.") from error


def stream(path: Path) -> io.BufferedReader:
    """Opens a file's raw bytes. After a transient fault, a read goes on where it was."""
    return io.BufferedReader(_Stream(path))


class _Stream(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        self.ranges, self.size, self.position = Ranges(path), buckets.stamp(path)[0], 0
        self.block, self.block_start = b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        if not 0 <= self.position < self.size:
            return 0
        if not 0 <= self.position - self.block_start < len(self.block):
            size = min(max(len(buffer), REQUEST_BYTES if self.ranges.remote else 2**16), self.size - self.position)
            self.block, self.block_start = self.ranges.read(self.position, size), self.position
        data = memoryview(self.block)[self.position - self.block_start :][: len(buffer)]
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


class Unchanged:
    """Notices a file that is written to after the run has taken its fingerprint. A bucket is asked once in a while."""

    def __init__(self, path: Path) -> None:
        self.path, self.stamp, self.remote = path, buckets.stamp(path), access.is_remote(path)
        self.asked = time.monotonic()

    def check(self) -> None:
        if self.remote and time.monotonic() - self.asked < WATCH_SECONDS:
            return
        if (stamp := buckets.stamp(self.path)) == self.stamp:
            self.asked = time.monotonic()
            return
        if self.remote or stamp[0] != self.stamp[0] or stamp[1][0] != self.stamp[1][0]:
            raise InputError(f"{self.path} has changed since the run began. Restore it, and run again.")
        # Only ctime differs, as it does after a harmless chmod too. A restart tells which it was.
        error = InputError(
            f"{self.path} has changed since the run began, or its owner, mode or links have. "
            "Start the job again: it goes on if the data is the same."
        )
        error.exit_code = LOST_PEER
        raise error


class Ranges:
    """Reads byte ranges without mapping the file, so memory stays flat however much of it a run visits."""

    def __init__(self, path: Path) -> None:
        self.path: Any = path
        self.remote = access.is_remote(path)

    def read(self, start: int, size: int) -> bytes:
        data = access.with_retries(self.path, lambda: self._attempt(start, size))
        if len(data) < size:
            raise InputError(f"{self.path} ends before byte {start + size}. It is cut short, or has become shorter.")
        return data

    def _attempt(self, start: int, size: int) -> bytes:
        if self.remote:
            return self.path.fs.cat_file(self.path.path, start=start, end=start + size) if size else b""
        try:
            file = _descriptor(self)  # Held, so that it stays open during the read.
            return os.pread(file.number, size, start)
        except OSError:
            _descriptor.cache_clear()  # A mount that has come back knows none of its old handles.
            raise


class _Descriptor:
    def __init__(self, file: Ranges) -> None:
        self.number = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


_descriptor = lru_cache(maxsize=256)(_Descriptor)


def prefetched(function: Callable[[T], U], items: Iterable[T], pool: Executor, depth: int) -> Iterator[U]:
    """Maps a function over items in order, with the next `depth` results under way in the pool."""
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
    """Maps a function over items in order. If it waits for a `remote` bucket, many calls run at once."""
    if not remote:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(REQUESTS) as pool:
        yield from prefetched(function, items, pool, REQUESTS)
