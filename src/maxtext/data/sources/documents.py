"""What the readers of text have in common."""

import bisect
import gzip
import hashlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from maxtext.errors import InputError, accessing, brief

MAX_DOCUMENT_BYTES = 2**26  # A document is tokenized in one piece, which takes about a hundred times its size.


class Source(Protocol):
    """The documents of one file."""

    fingerprint: str  # Of the documents' text: not of the file's name, compression or line endings.

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> str: ...


class Documents:
    """The documents of several files, numbered through."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = [source for source in sources if len(source)]
        self.starts = [0, *itertools.accumulate(map(len, self.sources))]
        self.fingerprint = hashlib.sha256("".join(source.fingerprint for source in self.sources).encode()).hexdigest()

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> str:
        file = bisect.bisect_right(self.starts, index) - 1
        return self.sources[file][index - self.starts[file]]


class Unchanged:
    """Notices a file that is written to after the run has taken its fingerprint."""

    def __init__(self, path: Path) -> None:
        self.path, self.stamp = path, self._stamp(path)

    def check(self) -> None:
        if self._stamp(self.path) != self.stamp:
            raise InputError(f"{self.path} has changed since the run began. Restore it, and run again.")

    @staticmethod
    def _stamp(path: Path) -> tuple[int, int]:
        with accessing(path):
            stat = path.stat()
        return stat.st_size, stat.st_mtime_ns


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def opened(path: Path, mode: str, **options: Any) -> Iterator[Any]:
    with accessing(path):
        try:
            with (gzip.open if is_compressed(path) else open)(path, mode, **options) as file:
                yield file
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise InputError(f"{path} is not a whole gzip file ({brief(error)}). Copy it again.") from error


def too_long(where: object) -> InputError:
    return InputError(
        f"{where} is a document of over {MAX_DOCUMENT_BYTES >> 20} MiB, the limit. "
        "Split it into several files or JSON lines."
    )
