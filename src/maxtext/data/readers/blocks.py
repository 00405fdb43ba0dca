"""Reads formats that state their number of documents by blocks, so that a large data set opens without being read."""

import bisect
import hashlib
import itertools
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maxtext.data.readers.conversations import StoredConversation
from maxtext.data.readers.documents import Document, Source, to_bytes
from maxtext.errors import accessing
from maxtext.storage import access

# These decide the order of documents, so they are part of the checkpoint format.
SMALL_BYTES = 2**25  # A data set up to this size is read and checked at the start, and shuffled as a whole.
TOGETHER = 16  # In a larger one, this many blocks are shuffled into each other.
SAMPLED_BLOCKS, SAMPLED_DOCUMENTS = 8, 32  # A larger one is known by its sizes and by the start of some blocks.


class Block(NamedTuple):
    """A group of documents that are read in order, such as a Parquet row group."""

    documents: int
    size: int  # In bytes, as stored.
    read: Callable[[], Iterator[Document]]
    item: Callable[[int], Document] | None = None  # If there is random access too.


def source(blocks: Sequence[Block], cache: Path) -> Source:
    """Returns the blocks' documents with random access. A small data set is read at once, and a large one lazily."""
    if sum(block.size for block in blocks) > SMALL_BYTES:
        return Blocks([block for block in blocks if block.documents], cache)
    counts = [0] * len(blocks)

    def documents() -> Iterator[Document]:
        for number, block in enumerate(blocks):
            for document in filter(len, block.read()):
                counts[number] += 1
                yield document

    spool = Spool(documents(), cache)
    spool.counts = counts
    return spool


class Spool:
    """Keeps documents in a temporary file, which gives them random access and keeps them out of memory."""

    def __init__(self, documents: Iterable[Document], cache: Path) -> None:
        self.ends, digest = array("q", [0]), hashlib.sha256()
        self.types: list[type] = []  # For each document. A chat data set can have plain texts too.
        with accessing(f"data_cache_dir={cache}"):
            cache.mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(dir=cache)  # noqa: SIM115
            weakref.finalize(self, self.file.close)
            for document in documents:
                data = to_bytes(document)
                self.types.append(type(document))
                self.ends.append(self.ends[-1] + self.file.write(data))
                digest.update(hashlib.sha256(data).digest())
            self.file.flush()
        self.fingerprint = digest.hexdigest()
        self.counts = [len(self)]  # By the block that they came from.

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> Document:
        start, end = self.ends[index], self.ends[index + 1]
        data = access.with_retries("data_cache_dir", lambda: os.pread(self.file.fileno(), end - start, start))
        if self.types[index] is StoredConversation:
            return StoredConversation.from_bytes(data)
        return data.decode() if issubclass(self.types[index], str) else np.frombuffer(data, "<i4")


class Blocks:
    """The documents of a large data set. Each block is read and checked when the run reaches it."""

    def __init__(self, blocks: Sequence[Block], cache: Path, open_blocks: int = TOGETHER) -> None:
        self.blocks, self.cache = blocks, cache
        self.starts = [0, *itertools.accumulate(block.documents for block in blocks)]
        self.in_order = not all(block.item for block in blocks)
        self.spool = lru_cache(open_blocks)(lambda number: Spool(blocks[number].read(), cache))

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr([block[:2] for block in self.blocks]).encode())
        for block in self.blocks[:: -(-len(self.blocks) // SAMPLED_BLOCKS) or 1]:
            for document in itertools.islice(block.read(), SAMPLED_DOCUMENTS):
                digest.update(to_bytes(document))
        return digest.hexdigest()

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Document:
        number = bisect.bisect_right(self.starts, index) - 1
        return (self.blocks[number].item or self.spool(number).__getitem__)(index - self.starts[number])

    def in_turn(self, numbers: Iterable[int]) -> Iterator[tuple[int, Document]]:
        """Yields the documents of these blocks with their indices, taking one from each block in turn."""
        readers = [enumerate(self.blocks[number].read(), self.starts[number]) for number in numbers]
        return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*readers)))
