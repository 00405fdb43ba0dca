"""Indexes files whose records can be found only by reading from the start.

The first use reads and checks the whole file, and caches where each record lies. A compressed file has no random
access, so its unpacked records are cached too.
"""

import hashlib
import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from maxtext.data.readers.documents import BadRecords, Column, Document, to_bytes
from maxtext.data.readers.files import Ranges, Unchanged, is_compressed, opened
from maxtext.errors import InputError, note
from maxtext.storage import access, temporary

SPAN = struct.Struct("<qq")  # Where a record starts, and its size.


class IndexedFile:
    """A file with a cached index of its records. A subclass defines `records` and `parse`."""

    def __init__(self, path: Path, column: Column, cache: Path) -> None:
        self.path, self.column = path, column
        original = Unchanged(path)
        place = str(path) if original.remote else (os.path.realpath(path), access.with_retries(path, path.stat).st_ino)
        identity = repr((type(self).__name__, place, original.stamp, column.name, column.vocab_size))
        identity += "".join(column.conversation) + (f", version {column.chat_version}" if column.normalizes else "")
        entry = cache / f"index-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"

        def load() -> tuple[int, str]:
            if not access.exists(entry):
                if original.stamp[0] >= 2**30:
                    note(f"reading all of {path} once, to index it")
                self._index(entry, original)
            for problem in json.loads(access.read(entry / "skipped") or "[]"):
                (column.bad_records or BadRecords(0)).add(problem)
            return (entry / "spans").stat().st_size // SPAN.size, (entry / "fingerprint").read_text()

        self.count, self.fingerprint = access.with_retries(f"data_cache_dir={cache}", load)
        self.spans, self.contents = Ranges(entry / "spans"), Ranges(entry / "records" if is_compressed(path) else path)
        self.unchanged = Unchanged(self.contents.path) if is_compressed(path) else original

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Document:
        self.unchanged.check()
        record = self.contents.read(*SPAN.unpack(self.spans.read(index * SPAN.size, SPAN.size)))
        return self.parse(record, str(self.path))

    def records(self, file: BinaryIO) -> Iterator[tuple[int, bytes, str]]:
        """Yields each record's offset, its bytes, and its place for messages."""
        raise NotImplementedError

    def parse(self, record: bytes, where: str) -> Document:
        raise NotImplementedError

    def _index(self, entry: Path, original: Unchanged) -> None:
        """Builds the entry under another name and renames it, so that an interrupted run leaves no half of one."""
        with temporary.temporary_path(entry.parent / "drafts", "entry") as staging:
            digest, copied, skipped = hashlib.sha256(), is_compressed(self.path), []

            def parse(record: bytes, where: str) -> Document:
                try:
                    return self.parse(record, where)
                except InputError as error:
                    skipped.append(str(error))
                    raise

            staging.mkdir()
            with (staging / "records").open("wb") as copy, (staging / "spans").open("wb") as spans:
                for offset, record, where in self._records():
                    if len(document := self.column.unless_bad(parse, record, where)):
                        spans.write(SPAN.pack(copy.tell() if copied else offset, len(record)))
                        digest.update(hashlib.sha256(to_bytes(document)).digest())
                        copy.write(record if copied else b"")
            original.check()
            (staging / "fingerprint").write_text(digest.hexdigest())
            (staging / "skipped").write_text(json.dumps(skipped))
            try:
                os.rename(staging, entry)
            except OSError:
                if not access.exists(entry):  # Otherwise another run has just made the same entry.
                    raise

    def _records(self) -> Iterator[tuple[int, bytes, str]]:
        with opened(self.path, "rb") as file:
            yield from self.records(file)
