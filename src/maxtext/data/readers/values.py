"""Decodes the values in a conversation's record, as the different file formats give them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from maxtext.storage.text import parse_json


class BadValue(Exception):
    """Says what is wrong with a record, in words that follow its place: "has no ..."."""


class Struct(dict[str, Any]):
    """An object from a table. It has the fields of every object in its column, in one order, with nulls to fill."""


def decoded(value: Any) -> Any:
    """Returns a list or an object that may have been stored as JSON text. Raises ValueError."""
    text = value.decode() if isinstance(value, bytes) else value
    return parse_json(text) if isinstance(text, str) else text


def as_list(value: Any) -> list[Any]:
    """Returns a list of objects that may have been stored as one object, or as an object of lists."""
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, Mapping):
        raise ValueError("not a list")
    if value and all(isinstance(column, list) for column in value.values()):
        return [Struct(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [value]


def as_structs(value: Any) -> Any:
    """Returns JSON that was written from a table as the table had it."""
    if isinstance(value, list):
        return [as_structs(item) for item in value]
    return Struct((key, as_structs(item)) for key, item in value.items()) if isinstance(value, Mapping) else value


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | bytes | list) and not value)


def from_arrow(cell: Any) -> Any:
    """Returns a cell of a Parquet file or of a Hugging Face data set, with each of its structs as a `Struct`."""
    return _typed(cell.as_py(), cell.type)


def _typed(value: Any, kind: Any) -> Any:
    from pyarrow import types

    if value is None:
        return None
    if getattr(kind, "extension_name", "") == "arrow.json":
        with suppress(ValueError):  # Arrow does not check it. Whatever needs a list or an object says so.
            return parse_json(value)
    if types.is_struct(kind):
        return Struct((field.name, _typed(value[field.name], field.type)) for field in kind)
    if types.is_map(kind):
        return {key: _typed(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_typed(item, kind.value_type) for item in value]
    if types.is_floating(kind) and value.is_integer() and abs(value) < 2**53:  # One fraction makes a column floats.
        return int(value)
    return value
