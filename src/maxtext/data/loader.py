"""Batches, made ahead of the step on another thread. Batch N depends only on the data, the seed and N."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from maxtext.configs.schema import Data
from maxtext.data.batch import Batch, assemble
from maxtext.data.instance_filter import filtered
from maxtext.data.streams import Cursor, Split, Stream, SyntheticStream, TextStream, TokenStream

STREAMS: dict[str, Callable[[Data, Split, int], Stream]] = {
    "synthetic": SyntheticStream,
    "grain": TextStream,
    "olmo_grain": TokenStream,
}
PREFETCH_TOKENS, PREFETCH_BATCHES = 2**21, 32  # Enough to cover the pause in which a window of text is tokenized.


class Loader:
    def __init__(self, config: Data, split: Split, size: int) -> None:
        """Opens and checks the data. `size` is the rows of a batch."""
        self.config, self.size = config, size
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

    def batches(self, cursor: Cursor) -> Generator[tuple[Batch, Cursor]]:
        """Each batch with the cursor that follows it. The last of an epoch is padded, so num_epoch changes none."""
        source = itertools.islice(self._read(cursor), self.limit)
        depth = max(2, min(PREFETCH_TOKENS // (self.size * self.config.max_target_length), PREFETCH_BATCHES))
        thread = ThreadPoolExecutor(1)
        try:
            ahead = deque(thread.submit(next, source, None) for _ in range(depth))
            while item := ahead.popleft().result():
                ahead.append(thread.submit(next, source, None))
                yield item
        finally:
            thread.shutdown(wait=False, cancel_futures=True)

    def _read(self, cursor: Cursor) -> Iterator[tuple[Batch, Cursor]]:
        config = self.config
        for _, epoch in itertools.groupby(self.stream.rows(cursor), key=lambda item: item.epoch):
            while taken := list(itertools.islice(epoch, self.size)):
                batch = assemble([item.row for item in taken], self.size, config.max_target_length, config.packed)
                batch = filtered(batch, config) if self.filter else batch
                if self.reuse:
                    yield from itertools.repeat((batch, cursor))
                yield batch, taken[-1].cursor
