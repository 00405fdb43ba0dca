"""Reads the column of documents in a Parquet file, a row group at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from maxtext.data.readers.blocks import Block
from maxtext.data.readers.documents import MAX_DOCUMENT_BYTES, Column, Document, too_long
from maxtext.data.readers.files import Unchanged, stream
from maxtext.data.readers.values import from_arrow
from maxtext.errors import InputError, accessing, brief, optional

ROWS = 32  # Decoded at once.


def blocks(path: Path, column: Column) -> list[Block]:
    """Returns a block for each row group, from the file's metadata alone."""
    found, first, unchanged = [], 1, Unchanged(path)
    with _opened(path) as file:
        names = column.fields(file.schema_arrow.names, str(path))
        starts = tuple(f"{name}." for name in names)
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            chunks = (group.column(index) for index in range(group.num_columns))
            own = (chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(starts))
            size = sum(chunk.total_uncompressed_size for chunk in own)
            if size > 4 * MAX_DOCUMENT_BYTES * max(group.num_rows, 1):  # Statistics can hold a document twice more.
                raise too_long(f"{path}, row {first} or a later one,")
            found.append(Block(group.num_rows, size, partial(_documents, unchanged, number, first, column, names)))
            first += group.num_rows
    return found


def _documents(unchanged: Unchanged, group: int, row: int, column: Column, names: list[str]) -> Iterator[Document]:
    unchanged.check()
    name = str(unchanged.path)
    with _opened(unchanged.path) as file:
        for batch in file.iter_batches(ROWS, [group], names, use_threads=False):
            for cells in zip(*map(batch.column, names), strict=True):
                yield column.unless_bad(_document, dict(zip(names, cells, strict=True)), column, f"{name}, row {row},")
                row += 1


def _document(cells: dict[str, Any], column: Column, where: str) -> Document:
    def value(cell: Any) -> Any:
        if column.normalizes:
            return from_arrow(cell)
        listed = None if column.conversation else getattr(cell, "values", None)
        return cell.as_py() if listed is None else listed.to_numpy(zero_copy_only=False)

    with accessing(where):  # A string can hold bytes that are not UTF-8.
        return column.of({name: value(cell) for name, cell in cells.items()}, where)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    arrow, parquet = (optional(name, "parquet", "Reading Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    with accessing(path), stream(path) as file:
        try:
            yield parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{path} is not a whole Parquet file ({brief(error)}). Copy it again, or correct grain_file_type."
            ) from error
