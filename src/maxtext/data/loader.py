"""Makes batches ahead of the step, on another thread. Batch N depends only on the data, the seed and N."""

import itertools
import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from maxtext.configs.schema import Data, Split
from maxtext.data import cursors, data_shards, transforms
from maxtext.data.batch import Batch, assemble, with_sources
from maxtext.data.cursors import Cursor
from maxtext.data.instance_filter import filtered
from maxtext.data.mixing import usage
from maxtext.data.mixing.data_source import DataSources
from maxtext.data.mixing.mixture import Mixture
from maxtext.data.packing.windows import Piece
from maxtext.data.readers.files import fetched
from maxtext.data.streams import PackedSequence
from maxtext.data.synthetic import SyntheticData

PREFETCH_TOKENS, PREFETCH_BATCHES = 2**21, 32  # Enough to cover the pause in which a window of text is tokenized.


class Read(NamedTuple):
    """A host's sequences of one batch, with where they come from."""

    batch: Batch
    cursor: Cursor  # The position after the batch.
    pieces: Sequence[Sequence[Piece]]  # For each sequence.
    usage: np.ndarray  # What each sequence has of each data source, as `usage.per_sequence` gives it.


class Loader:
    """Reads the batches of a split, from any cursor."""

    def __init__(self, config: Data, split: Split, size: int, smaller: Sequence[int] = ()) -> None:
        """Opens and checks the data. A batch has `size` sequences, and a ramp-up has `smaller` batches too."""
        self.split, self.size, self.given = split, size, config
        self.sources = None if config.dataset_type == "synthetic" else DataSources(config, split, size)
        if split == "train" and not self.sources:
            transforms.check_transformable(config, "the training data")
        if self.sources and split == "train" and config.reads_documents and not config.document_streams:
            chosen = data_shards.count(config, self.sources, math.gcd(size, *smaller))
            config = config.updated({"document_streams": chosen})
        if config.packing_window == "auto":
            config = config.updated({"packing_window": "fitted"})
        self._open(config)
        self.limit = config.eval_steps if split == "eval" and config.eval_steps > 0 else None
        self.filter = config.filtered and split == "train"
        self.reuse = config.reuse_example_batch and split == "train"

    @property
    def identity(self) -> dict[str, Any]:
        """Everything that decides the sequences, under the keys that set it."""
        return self.dataset.identity

    @property
    def shards(self) -> int:
        """The number of data shards that hosts can read separately."""
        return self.dataset.shards

    def skip(self, batches: str) -> None:
        """Takes another value of skip_batches, for the reads that begin from now on."""
        if batches != self.config.skip_batches:
            self._open(self.config.updated({"skip_batches": batches}))

    def batches(
        self, cursor: Cursor, size: int | None = None, own: Sequence[int] | None = None
    ) -> Generator[tuple[Batch, Cursor]]:
        """Yields each batch with the cursor that follows it. An epoch's last is padded, so num_epoch changes none.

        `size` is a smaller size, during a ramp-up. A host that gives the indices of its `own` sequences reads and gets
        only those.
        """
        with closing(self.reads(cursor, size, own)) as reads:
            yield from (read[:2] for read in reads)

    def reads(
        self, cursor: Cursor, size: int | None = None, own: Sequence[int] | None = None, all_shards: bool = False
    ) -> Generator[Read]:
        """Yields a `Read` for each of `batches`. Without `all_shards`, they end once a shard of this host runs out."""
        size = size or self.size
        if self.split == "train":
            self._resolve_auto_keys(cursor)
        reading = self._read(cursor, size, range(size) if own is None else own, all_shards)
        limited = itertools.islice(reading, self.limit)
        depth = max(2, min(PREFETCH_TOKENS // (size * self.config.max_target_length), PREFETCH_BATCHES))
        thread = ThreadPoolExecutor(1)
        prefetched = deque(thread.submit(next, limited, None) for _ in range(depth))
        try:
            while read := prefetched.popleft().result():
                prefetched.append(thread.submit(next, limited, None))
                yield read
        finally:
            for future in prefetched:
                future.cancel()
            thread.shutdown(wait=False)

    def _open(self, config: Data) -> None:
        self.config = config
        self.dataset = Mixture(config, self.split, self.sources) if self.sources else SyntheticData(config, self.split)

    def _resolve_auto_keys(self, cursor: Cursor) -> None:
        """Gives the keys that the user left at auto the values with which the cursor was made."""
        implied = cursors.implied_settings(cursor)
        changes = {key: value for key, value in implied.items() if getattr(self.given, key) in (None, "auto")}
        if any(getattr(self.config, key) != value for key, value in changes.items()):
            self._open(self.config.updated(changes))

    def _read(self, cursor: Cursor, size: int, own: Sequence[int], all_shards: bool) -> Iterator[Read]:
        config, dataset = self.config, self.dataset
        for sequences, after in dataset.batches(cursor, size, own, all_shards):
            segments = list(fetched(PackedSequence.load, sequences, dataset.remote))
            batch = assemble(segments, len(own), config.max_target_length, config.packed)
            if self.filter:
                batch = filtered(batch, config, whole=len(own) == size)
            pieces = [sequence.pieces for sequence in sequences]
            if self.split == "train" and config.mixes_sources:
                batch = with_sources(batch, segments, [[piece.source for piece in each] for each in pieces])
            used = usage.per_sequence(pieces, len(self.sources or ()))
            if config.holds_out_documents:
                usage.add_held_out(used, [sequence.held_out for sequence in sequences])
            if self.sources and self.sources.template:
                used = usage.with_overlong(used, [sequence.overlong for sequence in sequences])
            read = Read(batch, after, pieces, used)
            if self.reuse:
                yield from itertools.repeat(read._replace(cursor=cursor))
            yield read
