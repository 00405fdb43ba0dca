"""Files whose records can be found only by reading from the start.

The first use reads and checks the whole file, and caches where each record lies. A compressed file has no random
access, so its unpacked records are cached too.
"""

import hashlib
import os
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from maxtext.configs import buckets
from maxtext.data.sources.documents import Column, Document, packed
from maxtext.data.sources.files import Ranges, Unchanged, is_compressed, opened
from maxtext.errors import accessing, note

SPAN = struct.Struct("<qq")  # Where a record starts, and its size.


class IndexedFile:
    """A format gives `records` and `parse`."""

    def __init__(self, path: Path, column: Column, cache: Path) -> None:
        self.path, self.field = path, column
        stamp = buckets.stamp(path)
        place = str(path) if buckets.is_remote(path) else (str(path.resolve()), path.stat().st_ino)
        identity = repr((type(self).__name__, place, stamp, column.name, column.vocab_size))
        entry = cache / f"index-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
        with accessing(f"data_cache_dir={cache}"):
            if not entry.exists():
                if stamp[0] >= 2**30:
                    note(f"reading all of {path} once, to index it")
                self._index(entry)
            self.count = (entry / "spans").stat().st_size // SPAN.size
            self.fingerprint = (entry / "fingerprint").read_text()
        self.spans, self.contents = Ranges(entry / "spans"), Ranges(entry / "records" if is_compressed(path) else path)
        self.unchanged = Unchanged(self.contents.path)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Document:
        self.unchanged.check()
        record = self.contents.read(*SPAN.unpack(self.spans.read(index * SPAN.size, SPAN.size)))
        return self.parse(record, str(self.path))

    def records(self, file: BinaryIO) -> Iterator[tuple[int, bytes, str]]:
        """Each with its offset, and its place for messages."""
        raise NotImplementedError

    def parse(self, record: bytes, where: str) -> Document:
        raise NotImplementedError

    def _index(self, entry: Path) -> None:
        """Builds the entry under another name and renames it, so that an interrupted run leaves no half of one."""
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
            draft, digest, copied = Path(scratch, "entry"), hashlib.sha256(), is_compressed(self.path)
            draft.mkdir()
            with (draft / "records").open("wb") as copy, (draft / "spans").open("wb") as spans:
                for offset, record, where in self._records():
                    if len(document := self.parse(record, where)):
                        spans.write(SPAN.pack(copy.tell() if copied else offset, len(record)))
                        digest.update(hashlib.sha256(packed(document)).digest())
                        copy.write(record if copied else b"")
            (draft / "fingerprint").write_text(digest.hexdigest())
            try:
                os.rename(draft, entry)
            except OSError:
                if not entry.exists():  # Otherwise another run has just made the same entry.
                    raise

    def _records(self) -> Iterator[tuple[int, bytes, str]]:
        with opened(self.path, "rb") as file:
            yield from self.records(file)
