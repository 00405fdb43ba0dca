"""Reads a file of JSON lines, or of one JSON array. Each object is a document."""

from collections.abc import Iterator
from typing import BinaryIO

from maxtext.data.readers import json_array
from maxtext.data.readers.documents import MAX_DOCUMENT_BYTES, Document, json_problem, too_long
from maxtext.data.readers.indexed import IndexedFile
from maxtext.errors import InputError
from maxtext.storage.text import RepeatedKey, parse_json


class JsonlFile(IndexedFile):
    """The documents of one JSON file."""

    def records(self, file: BinaryIO) -> Iterator[tuple[int, bytes, str]]:
        offset, name = 0, str(self.path)
        if json_array.is_array(file):
            yield from json_array.records(file, name)
            return
        for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_BYTES + 1), b""), start=1):
            yield offset, line, f"{name}, line {number},"
            offset += len(line)
            while len(line) > MAX_DOCUMENT_BYTES and not line.endswith(b"\n"):  # The rest of one that was skipped.
                offset += len(line := file.readline(MAX_DOCUMENT_BYTES + 1))

    def parse(self, record: bytes, where: str) -> Document:
        if len(record) > MAX_DOCUMENT_BYTES:
            raise too_long(where)
        try:
            if not (line := record.decode("utf-8-sig")).strip():
                return ""
            fields = parse_json(line, only=None if self.column.conversation else self.column.name)
        except UnicodeError as error:
            fix = "Save the file as UTF-8, or if it is compressed, end its name in .gz, .zst, .xz or .bz2"
            raise InputError(f"{where} is not UTF-8 text ({error.args[-1]}). {fix}.") from error
        except RepeatedKey as error:
            raise InputError(f"{where} would lose a document: {error}.") from error
        except ValueError as error:
            raise InputError(
                f"{where} is not valid JSON ({json_problem(error)}). Each line must be one JSON object, ended by LF."
            ) from error
        if not isinstance(fields, dict):
            raise InputError(
                f"{where} is not a JSON object. Each record must be one, with the field {self.column.name!r}."
            )
        return self.column.of(fields, where)
