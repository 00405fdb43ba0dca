"""An ArrayRecord file of tf.Example messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from maxtext.configs import buckets
from maxtext.data.sources import tf_example
from maxtext.data.sources.blocks import Block
from maxtext.data.sources.documents import Column, Document
from maxtext.data.sources.files import Unchanged
from maxtext.errors import InputError, brief, optional


def blocks(path: Path, column: Column, cache: Path) -> list[Block]:
    """The library opens only local files, so one in a bucket is copied first."""
    file = Unchanged(buckets.local_copy(path, cache))

    def item(index: int) -> Document:
        file.check()
        with _reading(where := f"{path}, record {index + 1},"):
            (record,) = _kept_open(file).read([index])
        return tf_example.document(record, column, where)

    def read() -> Iterator[Document]:
        reader = _open(file)
        for number in range(1, count + 1):
            with _reading(where := f"{path}, record {number},"):
                record = reader.read()
            yield tf_example.document(record, column, where)

    with _reading(str(path)):
        reader = _open(file)
        count, options = reader.num_records(), reader.writer_options_string() or ""
    # Records that are compressed together are slow to read one by one.
    return [Block(count, file.stamp[0], read, item if "group_size:1" in options.split(",") else None)]


def _open(file: Unchanged) -> Any:
    library = optional("array_record.python.array_record_module", "arrayrecord", "grain_file_type=arrayrecord")
    reader = library.ArrayRecordReader(str(file.path), "readahead_buffer_size:0", file_reader_buffer_size=2**15)
    if not reader.ok():
        reader.close()  # This raises the reason.
    return reader


_kept_open = lru_cache(maxsize=256)(_open)


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError, UnicodeDecodeError) as error:
        raise InputError(
            f"{where} cannot be read as ArrayRecord ({brief(error, 100)}). Copy the file again, or set "
            "grain_file_type to text, jsonl, parquet, tfrecord or mmap."
        ) from error
