"""Parses TensorFlow's Example messages, which TFRecord and ArrayRecord files hold."""

from functools import cache
from typing import Any

import numpy as np

from maxtext.data.readers.documents import Column, Document
from maxtext.errors import InputError

# Message: its fields, as (number, name, type, whether it repeats).
MESSAGES = {
    "Example": [(1, "features", "Features", False)],
    "Features": [(1, "entries", "Entry", True)],
    "Entry": [(1, "name", "string", False), (2, "feature", "Feature", False)],
    "Feature": [(1, "texts", "Texts", False), (3, "numbers", "Numbers", False)],
    "Texts": [(1, "values", "bytes", True)],
    "Numbers": [(1, "values", "int64", True)],
}


def document(record: bytes, column: Column, where: str) -> Document:
    """Returns the document in a serialized Example."""
    from google.protobuf.message import DecodeError

    try:
        features = {entry.name: entry.feature for entry in _example().FromString(record).features.entries}
    except (DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{where} is not a tf.Example message. Check the file, and grain_file_type.") from error
    names = column.fields(features, where)
    if column.normalizes:
        return column.of({name: _texts(features[name]) for name in names}, where)
    return column.of({name: _value(features[name], name, where) for name in names}, where)


def _texts(feature: Any) -> Any:
    """Returns a conversation's field, in which a list can be one JSON text or one text for each item."""
    values = [*feature.texts.values, *feature.numbers.values]
    return values if len(values) > 1 else next(iter(values), None)


def _value(feature: Any, name: str, where: str) -> Any:
    if feature.HasField("numbers"):
        return np.array(feature.numbers.values, np.int64)
    if len(feature.texts.values) != 1:
        raise InputError(f"{where} has {len(feature.texts.values)} texts in the field {name!r}, and not one.")
    return feature.texts.values[0]


@cache
def _example() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message, fields in MESSAGES.items():
        added = file.message_type.add(name=message)
        for number, name, kind, repeats in fields:
            types: Any = {"type_name": f".{kind}"} if kind in MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            added.field.add(name=name, number=number, label="LABEL_REPEATED" if repeats else "LABEL_OPTIONAL", **types)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
