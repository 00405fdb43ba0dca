"""Opens one file of documents, in a format of ours or of a plug-in."""

import hashlib
from pathlib import Path
from typing import Any

from maxtext import registry
from maxtext.configs.schema import Data
from maxtext.data.readers import arrayrecord, blocks, megatron, parquet
from maxtext.data.readers.documents import Column, Document, Source, to_bytes
from maxtext.data.readers.files import Unchanged
from maxtext.data.readers.jsonl import JsonlFile
from maxtext.data.readers.text import TextFile
from maxtext.data.readers.tfrecord import TfRecordFile


def read(config: Data, name: str, path: Path, column: Column, cache: Path, **more: Any) -> Any:
    """Opens a file with the data format registered as `name`."""
    kind = registry.get("data_format", name, config.plugins)
    options = kind.parsed(config.plugin_options)
    found = kind.call(path, config=config, column=column, cache=cache, options=options, **more)
    if not kind.module:
        return found
    if isinstance(found, str | bytes) or not hasattr(found, "__len__") or not hasattr(found, "__getitem__"):
        raise registry.fault(kind.thing, "it must return a list of documents, or an object with len() and [index]")
    if not isinstance(getattr(found, "fingerprint", None), str | None):
        raise registry.fault(kind.thing, "the fingerprint of its documents must be a str, such as a hash's hexdigest()")
    return PluginFile(found, path, column)


class PluginFile:
    """Wraps a plug-in's documents, and checks them as those of any other format are checked."""

    def __init__(self, documents: Any, path: Path, column: Column) -> None:
        self.documents, self.path, self.column, self.unchanged = documents, path, column, Unchanged(path)
        with registry.plugin_errors():
            self.count = len(documents)
        self.fingerprint = getattr(documents, "fingerprint", None) or self._hash_of_documents()

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Document:
        self.unchanged.check()
        return self._document(index)

    def _document(self, index: int) -> Document:
        with registry.plugin_errors():
            value, where = self.documents[index], f"{self.path}, document {index + 1},"
        return self.column.unless_bad(self.column.of if isinstance(value, dict) else self.column.document, value, where)

    def _hash_of_documents(self) -> str:
        digest = hashlib.sha256()
        for index in range(self.count):
            digest.update(hashlib.sha256(to_bytes(self._document(index))).digest())
        return digest.hexdigest()


def open_text(path: Path, column: Column) -> Source:
    return TextFile(path, column)


def open_jsonl(path: Path, column: Column, cache: Path) -> Source:
    return JsonlFile(path, column, cache)


def open_tfrecord(path: Path, column: Column, cache: Path) -> Source:
    return TfRecordFile(path, column, cache)


def open_parquet(path: Path, column: Column) -> list[blocks.Block]:
    return parquet.blocks(path, column)


def open_arrayrecord(path: Path, column: Column, cache: Path) -> list[blocks.Block]:
    return arrayrecord.blocks(path, column, cache)


def open_mmap(path: Path, index: Path, config: Data, column: Column, cache: Path) -> Source:
    return megatron.MegatronFile(index, path, config.vocab_size, cache, column.bad_records)
