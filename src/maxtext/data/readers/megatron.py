"""Reads and writes Megatron's files. NAME.bin has the ids, and NAME.idx says where sequences and documents start."""

import hashlib
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from maxtext.data.readers import hashes, paths
from maxtext.data.readers.documents import MAX_DOCUMENT_BYTES, BadRecords, Column, too_long
from maxtext.data.readers.files import Ranges, Unchanged
from maxtext.errors import InputError
from maxtext.storage import buckets

# After the header: int32 lengths and int64 byte offsets of the sequences, and the first sequence of each document.
HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, documents plus one.
MAGIC = b"MMIDIDX\0\0"
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
SAMPLES = 64  # Documents that are checked at the start. Each is checked again when it is used.


def pairs(key: str, patterns: str, repeat: bool | None) -> list[tuple[Path, Path]]:
    """Returns the .idx and .bin files that patterns name by their common prefix, either suffix, or their folder."""
    found = {}
    for path in paths.expand(key, patterns, paths.MEGATRON_SUFFIXES, repeat, distinct=True):
        if path.suffix == hashes.SUFFIX:
            continue
        if path.suffix.lower() not in (".idx", ".bin"):
            raise InputError(f"{key}: {path} is not a .bin or .idx file. Narrow the glob, or correct grain_file_type.")
        index, data = (path.with_suffix(x.upper() if path.suffix.isupper() else x) for x in (".idx", ".bin"))
        found[index] = data
    return list(found.items())


class MegatronFile:
    """The documents of a .bin file, as its .idx file lists them."""

    def __init__(self, index: Path, data: Path, vocab_size: int, cache: Path, bad_records: BadRecords | None) -> None:
        self.index, self.data = Ranges(buckets.local_copy(index, cache)), Ranges(data)
        self.change_checks = Unchanged(self.index.path), Unchanged(data)
        self.name, self.column = str(data), Column("ids", vocab_size=vocab_size, bad_records=bad_records)
        size, self.size = (file.stamp[0] for file in self.change_checks)
        magic, version, code, self.sequences, starts = HEADER.unpack(self.index.read(0, HEADER.size))
        if (magic, version) != (MAGIC, 1) or code not in TYPES:
            raise InputError(f"{index} is not a Megatron index of version 1 for whole numbers. Check grain_file_type.")
        self.dtype, self.count = np.dtype(TYPES[code]), max(starts - 1, 0)
        self.offsets, self.firsts = HEADER.size + 4 * self.sequences, HEADER.size + 12 * self.sequences
        if size < self.firsts + 8 * starts:
            raise InputError(f"{index} is cut short: it lists {self.sequences} sequences. Copy it again.")
        listed = self._span(0, self.sequences - 1)[1] if self.sequences else 0
        if self.size != listed:
            raise InputError(f"{data} has {self.size} bytes, and {index.name} lists {listed}. Copy both again.")
        self.tokens = listed // self.dtype.itemsize
        digest = hashlib.sha256(repr((self.count, self.tokens)).encode())
        for number in range(0, self.count, -(-self.count // SAMPLES) or 1):
            digest.update(self[number].tobytes())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        where = f"{self.name}, document {index + 1},"
        for file in self.change_checks:
            file.check()
        first, after = struct.unpack("<qq", self.index.read(self.firsts + 8 * index, 16))
        listed = 0 <= first <= after <= self.sequences
        start, end = self._span(first, after - 1) if listed and first < after else (0, 0)
        if not listed or not 0 <= start <= end <= self.size or (start | end) % self.dtype.itemsize:
            raise InputError(f"{where} has a damaged entry in its .idx file. Copy that again.")
        if 4 * (end - start) > MAX_DOCUMENT_BYTES * self.dtype.itemsize:
            raise too_long(where)
        ids = np.frombuffer(self.data.read(start, end - start), self.dtype)
        return np.asarray(self.column.unless_bad(self.column.ids, ids, where))

    def _span(self, first: int, last: int) -> tuple[int, int]:
        """Returns the range of bytes from the sequence `first` through the sequence `last`."""
        start = self._start(first)
        length = int.from_bytes(self.index.read(HEADER.size + 4 * last, 4), "little")
        return start, (start if last == first else self._start(last)) + length * self.dtype.itemsize

    def _start(self, sequence: int) -> int:
        return int.from_bytes(self.index.read(self.offsets + 8 * sequence, 8), "little")


def write(index: Path, data: Path, documents: Iterable[np.ndarray], vocab_size: int) -> None:
    """Writes documents as a pair of files. The index appears last, so a pair that has one is complete."""
    code = 8 if vocab_size <= 2**16 else 4
    dtype, lengths = np.dtype(TYPES[code]), []
    with buckets.atomic_write(data) as temporary, temporary.open("wb") as file:
        for document in documents:
            file.write(document.astype(dtype).tobytes())
            lengths.append(len(document))
    offsets = dtype.itemsize * np.cumsum([0, *lengths], dtype="<i8")[:-1]
    arrays = np.array(lengths, "<i4"), offsets, np.arange(len(lengths) + 1, dtype="<i8")
    with buckets.atomic_write(index) as temporary:
        temporary.write_bytes(
            HEADER.pack(MAGIC, 1, code, len(lengths), len(lengths) + 1) + b"".join(map(np.ndarray.tobytes, arrays))
        )
