"""Reads ArrayRecord files of tf.Example messages."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from maxtext.data.readers import tf_example
from maxtext.data.readers.blocks import Block
from maxtext.data.readers.documents import Column, Document
from maxtext.data.readers.files import Unchanged
from maxtext.errors import InputError, brief, is_retryable, optional
from maxtext.storage import access, buckets

T = TypeVar("T")
USUAL_GROUP, FEWEST_TOGETHER = 2**16, 2**8  # Records.


def blocks(path: Path, column: Column, cache: Path) -> list[Block]:
    """Opens a file as one block. The library reads a disk or gs:// in place, and any other file is copied first."""
    file = Unchanged(path if in_place(path) else buckets.local_copy(path, cache))

    def item(index: int) -> Document:
        file.check()
        where = f"{path}, record {index + 1},"
        record = _reading(where, lambda: (_kept_in_bucket if file.remote else _kept_open)(file).read([index])[0])
        return column.unless_bad(tf_example.document, record, column, where)

    def read() -> Iterator[Document]:
        """Yields the documents in runs of whole groups. Reading one by one would stop all threads while it waits."""
        file.check()
        reader: Any = None

        def records(start: int) -> list[bytes]:
            nonlocal reader
            if reader is None or not reader.ok():  # One that has failed stays so.
                reader = _open(file)
            return reader.read(start, min(start + run, count))

        for start in range(0, count, run):
            found = _reading(f"{path}, from record {start + 1},", partial(records, start))
            for number, record in enumerate(found, start + 1):
                yield column.unless_bad(tf_example.document, record, column, f"{path}, record {number},")

    def describe() -> tuple[int, str]:
        reader = _open(file)
        return reader.num_records(), reader.writer_options_string() or ""

    count, options = _reading(str(path), describe)
    group = int(found[1]) if (found := re.search(r"group_size:(\d+)", options)) else USUAL_GROUP
    run = group * -(-FEWEST_TOGETHER // group)
    # Records that are compressed together are slow to read one by one.
    return [Block(count, file.stamp[0], read, item if group == 1 else None)]


def in_place(path: Path) -> bool:
    return str(path).startswith("gs://")


def _open(file: Unchanged) -> Any:
    library = optional("array_record.python.array_record_module", "arrayrecord", "grain_file_type=arrayrecord")
    reader = library.ArrayRecordReader(str(file.path), "readahead_buffer_size:0", file_reader_buffer_size=2**15)
    if not reader.ok():
        reader.close()  # This raises the reason.
    return reader


_kept_open = lru_cache(maxsize=256)(_open)
_kept_in_bucket = lru_cache(maxsize=2**14)(_open)  # Opening one again would fetch its index again.


def _reading(where: str, action: Callable[[], T]) -> T:
    """Calls the library with retries, and turns its other errors into an input error about `where`."""

    def attempt() -> T:
        try:
            return action()
        except (RuntimeError, IndexError, UnicodeDecodeError) as error:
            if is_retryable(error):
                _kept_open.cache_clear()
                _kept_in_bucket.cache_clear()
                raise
            raise InputError(
                f"{where} cannot be read as ArrayRecord ({brief(error, 100)}). Copy the file again, or set "
                "grain_file_type to text, jsonl, parquet, tfrecord or mmap."
            ) from error

    return access.with_retries(where.rstrip(","), attempt)
