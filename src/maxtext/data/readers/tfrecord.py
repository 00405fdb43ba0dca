"""Reads TFRecord files, in which each record lies between its length and a checksum."""

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import google_crc32c

from maxtext.data.readers import tf_example
from maxtext.data.readers.documents import MAX_DOCUMENT_BYTES, Document, too_long
from maxtext.data.readers.indexed import IndexedFile
from maxtext.errors import InputError


class TfRecordFile(IndexedFile):
    """The documents of one TFRecord file of tf.Example messages."""

    def records(self, file: BinaryIO) -> Iterator[tuple[int, bytes, str]]:
        return records(self.path, file)

    def parse(self, record: bytes, where: str) -> Document:
        return tf_example.document(record, self.column, where)


def records(path: Path, file: BinaryIO) -> Iterator[tuple[int, bytes, str]]:
    """Yields each record's offset, its checked bytes, and its place for messages."""
    offset = 0
    for number in itertools.count(1):
        if not (header := file.read(12)):
            return
        where = f"{path}, record {number},"
        (size,) = struct.unpack("<Q", _checked(header, 8, where))
        if size > MAX_DOCUMENT_BYTES:
            raise too_long(where)
        yield offset + 12, _checked(file.read(size + 4), size, where), where
        offset += size + 16


def _checked(data: bytes, size: int, where: str) -> bytes:
    """Returns the first `size` bytes, after checking the masked CRC-32C that follows them."""
    if len(data) < size + 4:
        raise InputError(f"{where} is cut short. Copy the file again.")
    crc = google_crc32c.value(content := data[:size])
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 != int.from_bytes(data[size:], "little"):
        raise InputError(f"{where} fails its checksum, so the file is damaged or not TFRecord. Check grain_file_type.")
    return content
