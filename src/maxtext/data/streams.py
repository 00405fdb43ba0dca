"""Streams of rows: synthetic, of token files, and of documents. One starts again from the cursor of any row.

Documents can be read in several lanes (document_streams), each a stream of its own over its part of every source.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data import cursors
from maxtext.data.batch import NO_TARGET, Row, masked
from maxtext.data.cursors import Cursor
from maxtext.data.mixing import interleaving
from maxtext.data.mixing.data_source import DataSource, DataSources, Split
from maxtext.data.mixing.interleaving import Mixture, Part
from maxtext.data.mixing.remainder import Dealing, Readings, most_together
from maxtext.data.packing import sequences
from maxtext.data.packing.windows import LONG_ROW, Overlong, Piece, Unread, Window, lengths_in, overlong_by_row, spelled
from maxtext.data.readers.files import fetched
from maxtext.data.tokenization.tokenizers import Conversation, Tokenizer
from maxtext.data.tokenization.workers import Workers
from maxtext.errors import InputError

# Documents are packed a window at a time, in which a ready token counts as 4 characters. These decide the order of
# rows, so they are part of the checkpoint format.
WINDOW_CHARACTERS, WINDOW_DOCUMENTS = 2**22, 2**14
EPOCH_ROWS = 8  # With so many rows, a fitted window has also reached its size where a source's epoch ends.
FIRST_CHUNK = 64  # The documents that are tokenized first. Chunks then double, up to the size of a window.


class Item(NamedTuple):
    epoch: int
    row: Row
    cursor: Cursor  # Of what follows the row.
    pieces: Sequence[Piece] = ()  # Where the row comes from.
    overlong: Sequence[Overlong] = ()  # The conversations that count as shortened or skipped with this row.


class Stream(Protocol):
    identity: dict[str, Any]  # Everything that decides the rows, under the keys that set it.
    total_batches: int | None  # None if it is not known in advance.

    def rows(self, cursor: Cursor) -> Iterator[Item]: ...


class SyntheticStream:
    """One batch of random tokens, which training repeats for ever."""

    def __init__(self, config: Data, split: Split, batch: int) -> None:
        length = config.max_target_length
        random = np.random.default_rng([config.data_shuffle_seed, split == "eval"])
        tokens = random.integers(config.vocab_size, size=(batch, length + 1), dtype=np.int32)
        piece = -(-length // config.max_segments_per_seq) if config.packed else length
        self.batch = [list(sequences.split(row, piece, truncate=False)) for row in tokens]
        self.identity: dict[str, Any] = {"dataset_type": config.dataset_type}
        self.total_batches = None if split == "train" else max(config.eval_steps, 1)

    def rows(self, cursor: Cursor) -> Iterator[Item]:
        epochs = itertools.islice(itertools.count(), self.total_batches)
        return (Item(epoch, row, {}) for epoch in epochs for row in self.batch)


class _Found(NamedTuple):
    """The item at a position of a stream."""

    supply: DataSource
    index_in_source: int | None  # None if it is gone.
    unread: Unread | None


class Interleaved:
    """What the streams from files share: their sources, mixed item by item."""

    total_batches: int | None = None

    def __init__(self, config: Data, split: Split, supplies: DataSources, alone: DataSource | None) -> None:
        """A stream that is a part of a `Blend` has one source `alone`."""
        self.config, self.key, self.supplies = config, config.files_key(split), supplies
        self.own = [alone] if alone else supplies
        self.lanes = config.document_streams or 1 if split == "train" and config.reads_documents else 1
        self.fitted = split == "train" and config.reads_documents and config.packing_window != "fixed"
        self.epochs, self.seed, self.remote = self.own[0].epochs, self.own[0].seed, any(x.remote for x in self.own)
        self.dealing, self.readings = Dealing(self.lanes, self.fitted, self.seed), [*map(Readings, self.own)]
        # Whether a window, and a batch of one lane, end with an epoch.
        self.apart = len(self.own) == 1 and not (self.fitted and (alone or self.lanes > 1))
        for supply in self.own:
            if len(supply) < self.lanes and not (self.fitted and not supply.blocks):
                raise InputError(
                    f"document_streams={self.lanes} is more than a source's {len(supply)} documents. Lower it."
                )
        self.parts = [Part(x.fingerprint, 1 if alone else x.weights[0], x.per_epoch) for x in self.own]
        if all(supply.epochs == self.epochs for supply in self.own):
            interleaving.announce(self.parts, [supply.name for supply in self.own])
        self.order = self.own[0].order(len(self.own[0]), self.own[0].blocks)

    def _mixture(self, cursor: Cursor, lane: int) -> tuple[Mixture, Callable[[int], _Found]]:
        """Also what finds the item at a position."""
        readings = [x.of_lane(lane, self.dealing, cursors.history(cursor, x.supply.fingerprint)) for x in self.readings]
        parts = [
            part._replace(epoch_of=reading.epoch, spare=supply.epochs - self.epochs)
            for part, reading, supply in zip(self.parts, readings, self.own, strict=True)
        ]
        mixture = Mixture(parts, cursor)

        def item(position: int) -> _Found:
            source, place = mixture[position]
            return _Found(self.own[source], readings[source].index(place), readings[source].unread(place))

        return mixture, item

    def _stretches(self, mixture: Mixture, start: int) -> Iterator[tuple[int, range]]:
        while (stretch := mixture.stretch(start, self.epochs, self.apart))[1]:
            yield stretch
            start = stretch[1].stop

    def _identity(self, *keys: str) -> dict[str, Any]:
        keys = ("dataset_type", "max_target_length", "enable_data_shuffling", "data_shuffle_seed", *keys)
        identity = {key: getattr(self.config, key) for key in keys} | {self.key: interleaving.identity(self.parts)}
        if self.config.olmo_document_attention and not self.own[0].config.reads_documents:
            identity["the ends of documents (olmo_document_attention, eos_token_id)"] = self.config.eos_token_id
        return identity


class _Unread(Sequence[np.ndarray]):
    """A row, which only the host that needs it reads."""

    def __init__(self, read: Callable[[], Row]) -> None:
        self.read = read

    def __len__(self) -> int:
        return len(self.read())

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.read())

    def __getitem__(self, index: Any) -> Any:
        return self.read()[index]


class TokenStream(Interleaved):
    def __init__(
        self,
        config: Data,
        split: Split,
        batch: int,
        supplies: DataSources | None = None,
        alone: DataSource | None = None,
    ) -> None:
        super().__init__(config, split, supplies or DataSources(config, split, batch), alone)
        self.identity, self.files = self._identity("token_order", "olmo_max_target_sequence_length"), self.own[0].items
        self.epoch_rows = len(self._mixture({}, 0)[0].stretch(0, self.epochs)[1])
        self.total_batches = -(-self.epoch_rows // batch) * (1 if len(self.own) > 1 else self.epochs)

    def rows(self, cursor: Cursor, lane: int = 0, workers: Workers | None = None) -> Iterator[Item]:
        (mixture, item), length = self._mixture(cursor, lane), self.config.max_target_length
        for epoch, positions in self._stretches(mixture, cursor.get("row", 0)):
            for position in positions:
                supply, index, _ = item(position)
                if index is not None:
                    row = _Unread(partial(self._read, supply, index))
                    piece = Piece(supply.number, index, 0, length, length)
                    yield Item(epoch, row, {"row": position + 1, **mixture.earlier}, [piece])

    def _read(self, supply: DataSource, index: int) -> Row:
        ids = np.concatenate([supply.read(index), [NO_TARGET]], dtype=np.int32)
        if not self.config.olmo_document_attention:
            return [ids]
        # As in OLMo-core, a document's EOS still predicts the first token of the next.
        eos = np.array(self.config.eos_token_id)
        ends = np.flatnonzero((ids[:-2] == eos) | (ids[:-2] == masked(eos))) + 1
        return [ids[start : end + 1] for start, end in itertools.pairwise([0, *ends, len(ids) - 1])]


class _Read(NamedTuple):
    """A document on its way to a window."""

    source: int
    item: int
    characters: int
    conversation: Conversation | None
    unread: Unread | None


class TextStream(Interleaved):
    """Reads a window of documents, tokenizes and packs it, and shuffles its rows, so a long document is spread out."""

    def __init__(
        self,
        config: Data,
        split: Split,
        batch: int,
        supplies: DataSources | None = None,
        alone: DataSource | None = None,
    ) -> None:
        super().__init__(config, split, supplies or DataSources(config, split, batch), alone)
        self.tokenizer: Tokenizer | None = self.supplies.tokenizer
        self.processes = config.grain_worker_count if split == "train" else config.grain_worker_count_eval
        self.documents, self.trains = self.own[0].items, split == "train"
        self.sharing = self.lanes * (len(self.supplies) if alone else 1) if self.fitted else 1  # One window's size.
        self.at_hand = 0  # The blocks that each source keeps open.
        self.identity = self._identity("packing", "max_segments_per_seq", "use_truncation")
        self.identity |= {"the tokenizer": self.tokenizer.fingerprint} if self.tokenizer else {}
        self.identity |= {"document_streams": self.lanes} if self.lanes > 1 else {}
        self.identity |= {cursors.FITTED: True} if self.fitted else {}
        if template := self.supplies.template:
            self.identity[cursors.TEMPLATE] = template.fingerprint

    def rows(self, cursor: Cursor, lane: int = 0, workers: Workers | None = None) -> Iterator[Item]:
        """Lanes that are read together can share their `workers`."""
        (mixture, item), first = self._mixture(cursor, lane), cursor.get("row", 0)
        together = max(most_together(self.dealing, cursors.history(cursor, x.fingerprint)) for x in self.own)
        if together * self.lanes > self.at_hand:
            self.at_hand = together * self.lanes
            for supply in self.own:
                supply.keep_blocks(self.at_hand)
        with ExitStack() as stack:
            chunks: Iterator[tuple[Any, Sequence[Any]]] = self._chunks(mixture, item, cursor.get("document", 0))
            if self.tokenizer:
                workers = workers or stack.enter_context(closing(Workers(self.tokenizer, self.processes)))
                chunks = workers.tokenized(chunks)
            unreported: list[Overlong] = []  # Of the windows that have no row.
            for epoch, start, window in self._windows(chunks, mixture, cursor):
                place: Cursor = {"document": start, "documents": window.documents, **mixture.earlier}
                place |= {cursors.LENGTHS: spelled(window.lengths)} if self.trains else {}
                place |= {cursors.UNREAD: window.unread} if window.unread else {}
                rows = window.rows_in_lane(start, lane, *self.dealing)
                overlong = overlong_by_row(rows, window.overlong)
                if rows:
                    overlong[0] += unreported
                unreported = [] if rows else unreported + window.overlong
                for number in range(first, len(rows)):
                    pieces = [piece for piece in rows[number] if piece.start + 1 < len(piece.tokens)]
                    after = place | {"row": number + 1}
                    yield Item(epoch, [piece.ids for piece in pieces], after, pieces, overlong[number])
                first = 0

    def _is_large(self, documents: int, characters: int) -> bool:
        return characters * self.sharing >= WINDOW_CHARACTERS or documents * self.sharing >= WINDOW_DOCUMENTS

    def _chunks(self, mixture: Mixture, item: Any, start: int) -> Iterator[tuple[Any, list[Any]]]:
        """Documents to tokenize together. Their label has the epoch, the position of its end, and a `_Read` each."""

        def read(position: int) -> tuple[_Read, Any]:
            supply, index, unread = item(position)
            found = "" if index is None else supply.read(index)
            characters = len(found) * (4 if isinstance(found, np.ndarray) else 1)
            conversation = found if isinstance(found, Conversation) else None
            return _Read(supply.number, index, characters, conversation, unread), found

        most = FIRST_CHUNK
        for epoch, positions in self._stretches(mixture, start):
            reads, documents, characters = [], [], 0
            for position, (label, found) in zip(positions, fetched(read, positions, self.remote), strict=True):
                reads.append(label)
                documents += [found] if label.characters else []
                characters += label.characters
                if len(reads) == most or self._is_large(len(reads), characters) or position == positions[-1]:
                    yield (epoch, positions.stop, reads), documents
                    reads, documents, characters, most = [], [], 0, min(2 * most, WINDOW_DOCUMENTS)

    def _windows(
        self, chunks: Iterator[tuple[Any, Sequence[Any]]], mixture: Mixture, cursor: Cursor
    ) -> Iterator[tuple[int, int, Window]]:
        """Each with its epoch and its position. A cursor says how many documents its own window has."""
        start, stated, window = cursor.get("document", 0), cursor.get("documents"), Window(self.config)
        new_epoch = mixture.end(mixture.epoch(start))
        earlier = iter(lengths_in(cursor[cursors.LENGTHS]) if stated and cursors.LENGTHS in cursor else ())

        def ends(position: int) -> bool:
            if stated:
                return window.documents == stated
            large = self._is_large(window.documents, window.characters)
            if not self.fitted or (large and self.sharing == 1 and window.length < LONG_ROW):
                return large
            return (large or (position >= new_epoch and len(window.fit.rows) >= EPOCH_ROWS)) and window.may_end

        for (epoch, stop, reads), documents in chunks:
            tokens = iter(documents)
            for source, index, characters, conversation, unread in reads:
                ids = next(tokens) if characters else np.zeros(0)
                ids, kept = self.supplies[source].fitted(conversation, ids)
                window.overlong += [] if kept is None else [Overlong(source, index, skipped=not kept)]
                was = next(earlier, None) if stated else None
                window.add(source, index, characters, ids, conversation is not None, was, unread)
                if (position := start + window.documents) == stop or ends(position):
                    yield epoch, start, window
                    start, stated, window = position, None, Window(self.config)
                    new_epoch = new_epoch if start < new_epoch else mixture.end(mixture.epoch(start))
