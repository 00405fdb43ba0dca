"""Opens the documents that a config names, in whichever format."""

from pathlib import Path
from typing import Any, NamedTuple

from maxtext.configs.buckets import is_remote
from maxtext.configs.files import user_path
from maxtext.configs.schema import Data
from maxtext.data import formats, paths
from maxtext.data.order import BlockOrder, Order, grain_order
from maxtext.data.sources import blocks, hf, megatron, tfds
from maxtext.data.sources.documents import Column, Documents, Source
from maxtext.data.sources.files import fetched
from maxtext.errors import InputError


class Corpus(NamedTuple):
    documents: Source
    remote: bool  # Whether each document is a request to a bucket.

    def order(self, epochs: int, seed: int | None) -> Order:
        if isinstance(self.documents, blocks.Blocks) and self.documents.in_order and seed is not None:
            return BlockOrder(self.documents.starts, blocks.TOGETHER, epochs, seed)
        return grain_order(len(self.documents), epochs, seed)

    def reader(self) -> Source:
        """Each keeps its own blocks at hand."""
        found = self.documents
        return blocks.Blocks(found.blocks, found.cache) if isinstance(found, blocks.Blocks) else found


def open_corpus(config: Data, split: Any, patterns: str) -> Corpus:
    """`patterns` are those of one source of the mixture."""
    key, cache = config.files_key(split), user_path(config.data_cache_dir)
    (name,) = getattr(config, f"{split}_data_columns")
    column = Column(name, f"{split}_data_columns", 0 if config.tokenizes(split) else config.vocab_size)
    kind = config.grain_file_type.lower()
    if config.dataset_type == "tfds":
        found = Corpus(blocks.source(tfds.blocks(config, split, column, cache), cache), False)
    elif config.dataset_type == "hf":
        rows = hf.resolve(config, split, patterns, column, cache)
        if isinstance(rows, blocks.Block):
            found = Corpus(blocks.source([rows], cache), False)
        else:
            found = _files(config, *rows, column, cache)
    elif kind == "mmap":
        pairs = megatron.pairs(key, patterns, config.read_repeated_files)
        remote = any(is_remote(data) for _, data in pairs)
        files = list(fetched(lambda x: formats.read(config, kind, x[1], column, cache, index=x[0]), pairs, remote))
        paths.report_empty([file.name for file in files if not len(file)], "no document")
        found = Corpus(Documents(files), remote)
    else:
        found = _files(config, kind, paths.expand(key, patterns, repeat=config.read_repeated_files), column, cache)
    if not len(found.documents):
        raise InputError(f"{key}={patterns} holds no text. Give files with documents in them.")
    return found


def _files(config: Data, kind: str, files: list[Path], column: Column, cache: Path) -> Corpus:
    remote = any(map(is_remote, files))
    opened: list[Any] = list(fetched(lambda path: formats.read(config, kind, path, column, cache), files, remote))
    in_blocks = kind in ("parquet", "arrayrecord")
    counts = (sum(block.documents for block in file) if in_blocks else len(file) for file in opened)
    paths.report_empty([path for path, count in zip(files, counts, strict=True) if not count], "no document")
    if in_blocks:
        return Corpus(blocks.source([block for file in opened for block in file], cache), False)
    return Corpus(Documents(opened), remote)
