"""Finds the records of a file that is one JSON array, without holding all of it in memory."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from maxtext.data.readers.documents import MAX_DOCUMENT_BYTES, json_problem
from maxtext.errors import InputError

CHUNK = 2**20
SPACE = re.compile(r"[ \t\r\n]*")
DECODER = json.JSONDecoder(strict=False)  # It only finds where a record ends. Each is then parsed as a line is.


def is_array(file: BinaryIO) -> bool:
    """Looks at the start of a file, and rewinds it. A list on the first of several lines is only a bad record."""
    head = file.read(2**16).removeprefix(codecs.BOM_UTF8).lstrip()
    file.seek(0)
    line, _, rest = head.partition(b"\n")
    return bool(re.match(rb"\[\s*[{\]]", head)) and not (line.rstrip().endswith(b"]") and rest.lstrip()[:1] == b"{")


def records(file: BinaryIO, name: str) -> Iterator[tuple[int, bytes, str]]:
    """Yields each record's offset, its bytes, and its place for messages."""
    text = _Text(file, name)
    text.take("[")
    number = 0
    while text.peek() != "]":
        if number:
            text.take(",")
        number += 1
        text.peek()
        offset, where = text.offset, f"{name}, line {text.line}, record {number},"
        yield offset, text.value(), where
    text.take("]")
    if text.peek():
        raise text.invalid("more follows the array")


class _Text:
    """A window on the file. It is decoded as Latin-1, so that a character's index is that of its byte."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.file, self.name, self.window, self.at = file, name, "", 0
        self.offset, self.line = 0, 1
        self._extend()
        self._advance(3 * self.window.startswith(codecs.BOM_UTF8.decode("latin-1")))

    def peek(self) -> str:
        """Skips white space, and returns the next character or, at the end of the file, none."""
        while True:
            self._advance(SPACE.match(self.window, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.window) or not self._extend():
                return self.window[self.at : self.at + 1]

    def take(self, character: str) -> None:
        if (found := self.peek()) != character:
            raise self.invalid(f"expecting {character!r}" if found else "it is cut short")
        self._advance(self.at + 1)

    def value(self) -> bytes:
        while True:
            try:
                end = DECODER.raw_decode(self.window, self.at)[1]
            except (ValueError, RecursionError) as error:
                if len(self.window) - self.at <= MAX_DOCUMENT_BYTES and self._extend():
                    continue
                self._advance(getattr(error, "pos", self.at))
                raise self.invalid(json_problem(error)) from error
            if end < len(self.window) or not self._extend():  # A number may go on.
                return self._advance(end).encode("latin-1")

    def invalid(self, problem: str) -> InputError:
        return InputError(
            f"{self.name}, line {self.line}, is not valid JSON ({problem}). The file must be one array of objects of "
            f"up to {MAX_DOCUMENT_BYTES >> 20} MiB each, or have one object on each line."
        )

    def _advance(self, end: int) -> str:
        passed, self.at = self.window[self.at : end], end
        self.offset += len(passed)
        self.line += passed.count("\n")
        return passed

    def _extend(self) -> bool:
        """Doubles what is unread, so that a long record is parsed only a few times."""
        if more := self.file.read(max(CHUNK, len(self.window) - self.at)):
            self.window, self.at = self.window[self.at :] + more.decode("latin-1"), 0
        return bool(more)
