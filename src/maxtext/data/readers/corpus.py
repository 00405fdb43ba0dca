"""Opens the documents that a config names, in whichever format."""

import itertools
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from maxtext.configs.schema import Data, Split
from maxtext.data import held_out
from maxtext.data.readers import arrayrecord, blocks, formats, hf, megatron, paths, tfds
from maxtext.data.readers.documents import BadRecords, Column, Documents, Source
from maxtext.data.readers.files import fetched
from maxtext.errors import InputError
from maxtext.storage.access import is_remote
from maxtext.storage.paths import user_path


class File(NamedTuple):
    """One file of a data source, as a checkpoint describes it."""

    name: str
    documents: int
    fingerprint: str


class Corpus(NamedTuple):
    """The documents of one data source, with the files that they come from."""

    documents: Source
    remote: bool  # Whether each document is a request to a bucket.
    files: Sequence[File]  # In the order of their documents.


def open_corpus(
    config: Data, split: Split, patterns: str, bad_records: BadRecords | None = None, key: str = ""
) -> Corpus:
    """Opens the `patterns` of one data source. Messages call them `key`, if that is not the split's usual key."""
    key, cache = key or config.files_key(split), user_path(config.data_cache_dir)
    names, text = getattr(config, f"{split}_data_columns"), config.tokenizes(split)
    conversation = names if config.use_sft and text else ()
    bad_records = bad_records or BadRecords(config.max_bad_records)
    vocab_size = 0 if text else config.vocab_size
    column = Column(names[0], f"{split}_data_columns", vocab_size, conversation, bad_records, config.chat_version)
    kind = config.grain_file_type.lower()

    def wanted(files: Sequence[Path]) -> Sequence[int]:
        if split == "eval":
            return range(len(files))
        return held_out.trainable(config, f"{key}={patterns}" if patterns else config.hf_path, files)

    if split == "train":
        held_out.check_splits(config)
    if config.dataset_type == "tfds":
        found = _corpus_of_blocks([(patterns, tfds.blocks(config, split, column, cache))], cache)
    elif config.dataset_type == "hf":
        rows = hf.resolve(config, split, patterns, column, cache, wanted)
        if isinstance(rows, blocks.Block):
            found = _corpus_of_blocks([(config.hf_path, [rows])], cache)
        else:
            found = _open_files(config, *rows, column, cache)
    elif kind == "mmap":
        pairs = megatron.pairs(key, patterns, config.read_repeated_files)
        pairs = [pairs[n] for n in wanted([data for _, data in pairs])]
        remote = any(is_remote(data) for _, data in pairs)
        files = list(fetched(lambda x: formats.read(config, kind, x[1], column, cache, index=x[0]), pairs, remote))
        paths.report_empty([file.name for file in files if not len(file)], "no document")
        found = _corpus_of_files([data for _, data in pairs], files, remote)
    else:
        listed = paths.expand(key, patterns, repeat=config.read_repeated_files, folders=True)
        found = _open_files(config, kind, [listed[n] for n in wanted(listed)], column, cache)
    if not len(found.documents):
        raise InputError(f"{key}={patterns} holds no text. Give files with documents in them.")
    return found


def _open_files(config: Data, kind: str, files: list[Path], column: Column, cache: Path) -> Corpus:
    remote = any(map(is_remote, files))
    opened: list[Any] = list(fetched(lambda path: formats.read(config, kind, path, column, cache), files, remote))
    in_blocks = kind in ("parquet", "arrayrecord")
    counts = (sum(block.documents for block in file) if in_blocks else len(file) for file in opened)
    paths.report_empty([path for path, count in zip(files, counts, strict=True) if not count], "no document")
    if in_blocks:
        requests = kind == "arrayrecord" and any(map(arrayrecord.in_place, files))
        return _corpus_of_blocks(list(zip(map(str, files), opened, strict=True)), cache, requests)
    return _corpus_of_files(files, opened, remote)


def _corpus_of_files(names: Sequence[Path], opened: Sequence[Source], remote: bool) -> Corpus:
    files = [File(str(name), len(file), file.fingerprint[:16]) for name, file in zip(names, opened, strict=True)]
    return Corpus(Documents(opened), remote, files)


def _corpus_of_blocks(
    named: Sequence[tuple[str, Sequence[blocks.Block]]], cache: Path, requests: bool = False
) -> Corpus:
    """Joins the blocks of named files. A file's fingerprint is that of its blocks' sizes, as it is not read whole."""
    every = [block for _, own in named for block in own]
    source = blocks.source(every, cache)
    counts = iter(source.counts if isinstance(source, blocks.Spool) else [block.documents for block in every])
    files = [
        File(name, sum(itertools.islice(counts, len(own))), str(zlib.crc32(repr([x[:2] for x in own]).encode())))
        for name, own in named
    ]
    return Corpus(source, requests and isinstance(source, blocks.Blocks) and not source.in_order, files)
