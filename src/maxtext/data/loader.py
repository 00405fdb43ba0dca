"""Batches, made ahead of the step on another thread. Batch N depends only on the data, the seed and N."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from maxtext.configs.schema import Data
from maxtext.data import cursors
from maxtext.data.batch import Batch, Row, assemble
from maxtext.data.instance_filter import filtered
from maxtext.data.sources.files import fetched
from maxtext.data.streams import Cursor, Split, Stream, SyntheticStream, TextStream, TokenStream

STREAMS: dict[str, Callable[[Data, Split, int], Stream]] = {
    "synthetic": SyntheticStream,
    "grain": TextStream,
    "hf": TextStream,
    "tfds": TextStream,
    "olmo_grain": TokenStream,
}
PREFETCH_TOKENS, PREFETCH_BATCHES = 2**21, 32  # Enough to cover the pause in which a window of text is tokenized.


class Loader:
    def __init__(self, config: Data, split: Split, size: int) -> None:
        """Opens and checks the data. `size` is the rows of a batch."""
        self.config, self.split, self.size = config, split, size
        self.stream = STREAMS[config.dataset_type](config, split, size)
        self.limit = config.eval_steps if split == "eval" and config.eval_steps > 0 else None
        self.filter = config.filtered and split == "train"
        self.reuse = config.reuse_example_batch and split == "train"

    @property
    def identity(self) -> dict[str, Any]:
        return self.stream.identity

    @property
    def total_batches(self) -> int | None:
        return None if self.reuse else self.stream.total_batches

    def batches(
        self, cursor: Cursor, size: int | None = None, own: Sequence[int] | None = None
    ) -> Generator[tuple[Batch, Cursor]]:
        """Each batch with the cursor that follows it. The last of an epoch is padded, so num_epoch changes none.

        `size` is a smaller one, during a ramp-up. A host that names its `own` rows reads and gets only those.
        """
        size = size or self.size
        reading = self._read(cursor, size, range(size) if own is None else own)
        source = itertools.islice(reading, self.limit)
        depth = max(2, min(PREFETCH_TOKENS // (size * self.config.max_target_length), PREFETCH_BATCHES))
        thread = ThreadPoolExecutor(1)
        ahead = deque(thread.submit(next, source, None) for _ in range(depth))
        try:
            while item := ahead.popleft().result():
                ahead.append(thread.submit(next, source, None))
                yield item
        finally:
            for future in ahead:
                future.cancel()
            thread.shutdown(wait=False)

    def _read(self, cursor: Cursor, size: int, own: Sequence[int]) -> Iterator[tuple[Batch, Cursor]]:
        config, stream = self.config, self.stream
        if isinstance(stream, SyntheticStream) and size != self.size:
            stream = SyntheticStream(config, self.split, size)
        remote = isinstance(stream, TokenStream) and stream.remote
        in_lanes = isinstance(stream, TextStream) and stream.lanes > 1
        for rows, after in (_from_lanes if in_lanes else _in_turn)(stream, cursor, size, own):
            read: list[Row] = list(fetched(list, rows, remote))
            batch = assemble(read, len(own), config.max_target_length, config.packed)
            batch = filtered(batch, config, whole=len(own) == size) if self.filter else batch
            if self.reuse:
                yield from itertools.repeat((batch, cursor))
            yield batch, after


def _in_turn(stream: Any, cursor: Cursor, size: int, own: Sequence[int]) -> Iterator[tuple[list[Row], Cursor]]:
    for _, epoch in itertools.groupby(stream.rows(cursor), key=lambda item: item.epoch):
        while taken := list(itertools.islice(epoch, size)):
            yield [taken[row].row if row < len(taken) else () for row in own], taken[-1].cursor


def _from_lanes(stream: Any, cursor: Cursor, size: int, own: Sequence[int]) -> Iterator[tuple[list[Row], Cursor]]:
    """Each lane fills an equal run of a batch's rows. They pass from epoch to epoch unpadded, until one runs out."""
    each = size // stream.lanes
    lanes = {lane: stream.rows(cursors.of_lane(cursor, lane), lane) for lane in {row // each for row in own}}
    while True:
        taken = {lane: list(itertools.islice(rows, each)) for lane, rows in lanes.items()}
        if any(len(items) < each for items in taken.values()):
            return
        after = cursors.of_lanes({lane: items[-1].cursor for lane, items in taken.items()})
        yield [taken[row // each][row % each].row for row in own], after
