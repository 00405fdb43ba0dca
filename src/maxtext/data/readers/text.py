"""Reads a text file as one document."""

import hashlib
from pathlib import Path

from maxtext.data.readers.documents import MAX_DOCUMENT_BYTES, Column, too_long
from maxtext.data.readers.files import Unchanged, opened
from maxtext.errors import InputError


class TextFile:
    """A file that is one document, or none if it is blank."""

    def __init__(self, path: Path, column: Column) -> None:
        self.path, self.unchanged = path, Unchanged(path)
        text = str(column.unless_bad(self.__getitem__, 0))
        self.count = 1 if text.strip() else 0
        self.fingerprint = hashlib.sha256(text.encode()).hexdigest()

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> str:
        self.unchanged.check()
        with opened(self.path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_DOCUMENT_BYTES + 1)
        if len(text) > MAX_DOCUMENT_BYTES:
            raise too_long(self.path)
        if "\0" in text:
            raise InputError(f"{self.path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
        return text
