"""Batches, made ahead of the step on another thread. Batch N depends only on the data, the seed and N."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maxtext.configs.derived import mixture_phase, skipped_batches, skipped_before
from maxtext.configs.schema import Data
from maxtext.data import cursors, data_shards
from maxtext.data.batch import Batch, Row, assemble
from maxtext.data.cursors import Cursor
from maxtext.data.instance_filter import filtered
from maxtext.data.mixing import blend, usage
from maxtext.data.mixing.data_source import DataSources, Split
from maxtext.data.packing.windows import Piece
from maxtext.data.readers.files import fetched
from maxtext.data.streams import Item, Stream, SyntheticStream, TextStream, TokenStream
from maxtext.data.tokenization.workers import Workers

STREAMS: dict[str, Callable[..., Stream]] = {
    "synthetic": SyntheticStream,
    "grain": TextStream,
    "hf": TextStream,
    "tfds": TextStream,
    "olmo_grain": TokenStream,
}
PREFETCH_TOKENS, PREFETCH_BATCHES = 2**21, 32  # Enough to cover the pause in which a window of text is tokenized.
PADDING = Item(0, (), {})


class Read(NamedTuple):
    """A host's rows of one batch."""

    batch: Batch
    cursor: Cursor  # Of what follows.
    pieces: Sequence[Sequence[Piece]]  # For each row.
    usage: np.ndarray


class Loader:
    def __init__(self, config: Data, split: Split, size: int, smaller: Sequence[int] = ()) -> None:
        """Opens and checks the data. `size` is the rows of a batch, and a ramp-up has `smaller` ones too."""
        self.split, self.size, self.given = split, size, config
        self.supplies = None if config.dataset_type == "synthetic" else DataSources(config, split, size)
        if self.supplies and split == "train" and config.reads_documents and not config.document_streams:
            chosen = data_shards.count(config, self.supplies, math.gcd(size, *smaller))
            config = config.updated({"document_streams": chosen})
        if config.packing_window == "auto":
            config = config.updated({"packing_window": "fitted"})
        self._open(config)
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
        with closing(self.reads(cursor, size, own)) as reads:
            yield from (read[:2] for read in reads)

    def reads(
        self, cursor: Cursor, size: int | None = None, own: Sequence[int] | None = None, all_lanes: bool = False
    ) -> Generator[Read]:
        """As `batches`. They end early if one of the host's lanes runs out, unless it reads `all_lanes`."""
        size, known = size or self.size, cursors.settled(cursor) if self.split == "train" else {}
        known = {key: value for key, value in known.items() if getattr(self.given, key) in (None, "auto")}
        if any(getattr(self.config, key) != value for key, value in known.items()):
            self._open(self.config.updated(known))
        reading = self._read(cursor, size, range(size) if own is None else own, all_lanes)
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

    def _open(self, config: Data) -> None:
        self.config, supplies = config, self.supplies
        self.stream: Any
        if supplies and self.split == "train" and blend.is_needed(config, supplies):
            self.stream = blend.Blend(config, self.size, supplies)
        else:
            self.stream = STREAMS[config.dataset_type](config, self.split, self.size, *[supplies] if supplies else [])
        self.lanes: int = getattr(self.stream, "lanes", 1)

    def _read(self, cursor: Cursor, size: int, own: Sequence[int], all_lanes: bool) -> Iterator[Read]:
        config, stream = self.config, self.stream
        if isinstance(stream, SyntheticStream) and size != self.size:
            stream = SyntheticStream(config, self.split, size)
        remote = isinstance(stream, TokenStream | blend.Blend) and stream.remote
        shared = {key: cursor[key] for key in [cursors.MENDS] if key in cursor}
        shared |= {cursors.STREAMS: self.lanes} if cursors.FITTED in stream.identity else {}
        dealt = self.lanes > 1 or isinstance(stream, blend.Blend)
        for items, after in self._dealt(cursor, size, own, all_lanes) if dealt else _in_turn(stream, cursor, size, own):
            rows: list[Row] = list(fetched(lambda item: [piece for piece in item.row], items, remote))  # noqa: C416
            batch, pieces = assemble(rows, len(own), config.max_target_length, config.packed), [x.pieces for x in items]
            batch = filtered(batch, config, whole=len(own) == size) if self.filter else batch
            used = usage.of_rows(pieces, len(self.supplies or ()))
            if self.supplies and self.supplies.template:
                used = usage.with_overlong(used, [item.overlong for item in items])
            read = Read(batch, after | shared, pieces, used)
            if self.reuse:
                yield from itertools.repeat(read._replace(cursor=cursor))
            yield read

    def _dealt(self, cursor: Cursor, size: int, own: Sequence[int], all_lanes: bool) -> Iterator[tuple[Any, Cursor]]:
        """From lanes, which pass from epoch to epoch unpadded."""
        config, count, tokenizer = self.config, self.lanes, self.supplies and self.supplies.tokenizer
        read, starts = (
            range(count) if all_lanes else data_shards.needed(own, size, count),
            cursors.by_lane(cursor, count),
        )
        latest, turn = {lane: starts[lane] for lane in read}, cursor.get(cursors.TURN, 0)
        with ExitStack() as stack:
            workers = stack.enter_context(closing(Workers(tokenizer, config.grain_worker_count))) if tokenizer else None
            mends = {cursors.MENDS: cursor.get(cursors.MENDS, {})}
            takes, blended = self._lanes({lane: starts[lane] | mends for lane in read}, workers)
            for (step, tokens), following in itertools.pairwise(self._steps(cursor, size)):
                phase, before = mixture_phase(config, step, tokens), tokens // config.max_target_length
                taken, turn = data_shards.deal(takes, count, size, phase, before, turn, bool(blended) and count > 1)
                if not taken:
                    return
                latest |= {lane: items[-1].cursor for lane, items in taken.items() if items}
                latest |= {lane.number: lane.cursor for lane in blended}  # One can have lent a row since.
                if len(read) == count:
                    rows = dict(enumerate(item for items in taken.values() for item in items))
                else:
                    rows = {lane * size // count + row: x for lane in read for row, x in enumerate(taken[lane])}
                if not rows or (len(read) < count and len(rows) < len(read) * size // count):
                    return
                after = (cursors.of_lanes(latest) if count > 1 else latest[0]) | ({cursors.TURN: turn} if turn else {})
                if isinstance(self.stream, blend.Blend):
                    after |= dict(zip((cursors.STEP, cursors.TOKENS), following, strict=True))
                yield [rows.get(row, PADDING) for row in own], after

    def _lanes(
        self, starts: dict[int, Cursor], workers: Workers | None
    ) -> tuple[dict[int, data_shards.Take], list[blend.Lane]]:
        if not isinstance(self.stream, blend.Blend):
            streams = {lane: self.stream.rows(cursor, lane, workers) for lane, cursor in starts.items()}
            return {lane: partial(_next_row, rows) for lane, rows in streams.items()}, []
        blended = [blend.Lane(self.stream, cursor, lane, workers) for lane, cursor in starts.items()]
        for lane in blended if len(blended) == self.lanes else ():
            lane.lenders = blended
        return {lane.number: lane.take for lane in blended}, blended

    def _steps(self, cursor: Cursor, size: int) -> Iterator[tuple[int, int]]:
        """For each batch, its step and the tokens before that. One that is skipped belongs to the next step."""
        skipped, first = skipped_batches(self.config.skip_batches), cursor.get(cursors.STEP, 0)
        for step in itertools.count(first):
            tokens = cursor.get(cursors.TOKENS, 0) + (step - first) * size * self.config.max_target_length
            yield from itertools.repeat((step, tokens), 1 + skipped_before(skipped, step))


def _next_row(rows: Iterator[Item], phase: int, position: int) -> Item | None:
    return next(rows, None)


def _in_turn(stream: Any, cursor: Cursor, size: int, own: Sequence[int]) -> Iterator[tuple[list[Item], Cursor]]:
    for _, epoch in itertools.groupby(stream.rows(cursor), key=lambda item: item.epoch):
        while taken := list(itertools.islice(epoch, size)):
            yield [taken[row] if row < len(taken) else PADDING for row in own], taken[-1].cursor
