"""Turns a group of data sources into a stream of sequences, which can start again from the cursor of any sequence.

Documents can be read in several data shards (document_streams), each over its own part of every source.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maxtext.configs.schema import Data, Split
from maxtext.data import cursors
from maxtext.data.batch import Segments, without_final_target
from maxtext.data.cursors import Cursor
from maxtext.data.mixing import interleaving
from maxtext.data.mixing.data_source import DataSource, DataSources, HeldOut, size_in_characters
from maxtext.data.mixing.epochs import Epochs
from maxtext.data.mixing.interleaving import Interleaving, WeightedSource
from maxtext.data.mixing.resharding import Partitioning, SourceEpochs, most_open_blocks
from maxtext.data.packing import windows
from maxtext.data.packing.windows import Overlong, Piece, Unread, Window
from maxtext.data.readers.files import fetched
from maxtext.data.tokenization.tokenizers import Conversation
from maxtext.data.tokenization.workers import Workers
from maxtext.errors import InputError, warn

# Documents are packed a window at a time. These decide the order of sequences, so they are part of the checkpoint
# format.
WINDOW_CHARACTERS, WINDOW_DOCUMENTS = 2**22, 2**14
EPOCH_SEQUENCES = 8  # With so many sequences, a fitted window has also reached its size where a source's epoch ends.
FIRST_CHUNK = 64  # The number of documents that are tokenized first. Chunks then double, up to the size of a window.


class PackedSequence(NamedTuple):
    """One sequence of a stream."""

    epoch: int
    segments: Segments | Callable[[], Segments]  # A function, if only the host that needs the tokens is to read them.
    cursor: Cursor  # The stream's position after this sequence.
    pieces: Sequence[Piece] = ()  # Where the tokens come from.
    overlong: Sequence[Overlong] = ()  # The conversations that count as shortened or skipped with this sequence.
    held_out: Sequence[int] = ()  # The source of each held-out document that counts as passed with this sequence.

    def load(self) -> Segments:
        """Returns the segments, and reads them first if necessary."""
        return self.segments() if callable(self.segments) else self.segments


PADDING = PackedSequence(0, (), {})


class Stream:
    """Interleaves a `group` of a split's data sources item by item. A subclass makes sequences of the items."""

    identity: dict[str, Any]  # Everything that decides the sequences, under the keys that set it.

    def __init__(
        self, config: Data, split: Split, sources: DataSources, group: Sequence[DataSource], is_separate: bool
    ) -> None:
        """Checks the group. `is_separate` says that each source of the split has a stream of its own."""
        self.config, self.split, self.sources, self.group = config, split, sources, group
        self.processes = config.grain_worker_count if split == "train" else config.grain_worker_count_eval
        trains_on_documents = split == "train" and config.reads_documents
        self.shards = (config.document_streams or 1) if trains_on_documents else 1
        self.fitted = trains_on_documents and config.packing_window != "fixed"
        self.epochs, self.remote = group[0].epochs, any(source.remote for source in group)
        self.partitioning = Partitioning(self.shards, self.fitted, group[0].seed)
        self.source_epochs = [SourceEpochs(source) for source in group]
        self.splits_at_epochs = len(group) == 1 and not (self.fitted and (is_separate or self.shards > 1))
        # The number of windows that together have the size WINDOW_CHARACTERS.
        self.open_windows = self.shards * (len(sources) if is_separate else 1) if self.fitted else 1
        self.open_blocks = 0  # The number of blocks that each source keeps open.
        for source in group:
            if len(source) < self.shards and (source.blocks or not self.fitted):
                raise InputError(
                    f"document_streams={self.shards} is more than a source's {len(source)} documents. Lower it."
                )
        self.weighted = [
            WeightedSource(source.fingerprint, 1 if is_separate else source.weights[0], source.per_epoch)
            for source in group
        ]
        if all(source.epochs == self.epochs for source in group):
            interleaving.note_epoch_length(self.weighted, [source.name for source in group])
        self.identity = self._identity()

    def sequences(self, cursor: Cursor, shard: int = 0, workers: Workers | None = None) -> Iterator[PackedSequence]:
        """Yields one shard's sequences from a cursor on. Shards that are read together can share their `workers`."""
        raise NotImplementedError

    def _order(self, cursor: Cursor, shard: int) -> tuple[Interleaving, list[Epochs]]:
        """Returns the order of the sources in a shard, and the order of each source's items."""
        orders = [
            epochs.for_shard(shard, self.partitioning, cursors.history(cursor, epochs.source.fingerprint))
            for epochs in self.source_epochs
        ]
        weighted = [
            entry._replace(epoch_of=order.epoch, extra_epochs=source.epochs - self.epochs)
            for entry, order, source in zip(self.weighted, orders, self.group, strict=True)
        ]
        return Interleaving(weighted, cursor), orders

    def _spans(self, order: Interleaving, start: int) -> Iterator[tuple[int, range]]:
        """Yields each range of positions that may share a window or a batch, with its epoch."""
        while True:
            epoch, positions = order.span(start, self.epochs, self.splits_at_epochs)
            if not positions:
                return
            yield epoch, positions
            start = positions.stop

    def _identity(self) -> dict[str, Any]:
        identity = self._settings("dataset_type", "max_target_length", "enable_data_shuffling", "data_shuffle_seed")
        return identity | {self.config.files_key(self.split): interleaving.identity(self.weighted)}

    def _settings(self, *keys: str) -> dict[str, Any]:
        return {key: getattr(self.config, key) for key in keys}


class TokenFileStream(Stream):
    """Reads token files, in which each item is a sequence already."""

    def sequences(self, cursor: Cursor, shard: int = 0, workers: Workers | None = None) -> Iterator[PackedSequence]:
        order, item_orders = self._order(cursor, shard)
        length = self.config.max_target_length
        for epoch, positions in self._spans(order, cursor.get(cursors.SEQUENCE, 0)):
            for position in positions:
                number, place = order[position]
                source, index = self.group[number], item_orders[number].index(place)
                if index is not None:
                    after = {cursors.SEQUENCE: position + 1, **order.earlier}
                    piece = Piece(source.number, index, 0, length, length)
                    yield PackedSequence(epoch, partial(self._read, source, index), after, [piece])

    def _read(self, source: DataSource, index: int) -> Segments:
        tokens = without_final_target(source.read(index))
        if not self.config.olmo_document_attention:
            return [tokens]
        # As in OLMo-core, a document's EOS still predicts the first token of the next.
        ends = np.flatnonzero(tokens.ids[:-2] == self.config.eos_token_id) + 1
        return [tokens[start : end + 1] for start, end in itertools.pairwise([0, *ends, len(tokens) - 1])]

    def _identity(self) -> dict[str, Any]:
        identity = super()._identity() | self._settings("token_order", "olmo_max_target_sequence_length")
        if self.config.olmo_document_attention:
            identity["the ends of documents (olmo_document_attention, eos_token_id)"] = self.config.eos_token_id
        return identity


class _Document(NamedTuple):
    """What a window needs to know of a document, besides its tokens."""

    source: DataSource
    item: Any  # Its index in the source, or None if a change of the files has removed it.
    epoch: int  # That of its source. It is only worked out for transforms.
    characters: int
    conversation: Conversation | None
    unread: Unread | None
    is_held_out: bool


class _Chunk(NamedTuple):
    """Documents that are tokenized together."""

    epoch: int
    span_end: int  # The position at which a window must end.
    documents: list[_Document]


class DocumentStream(Stream):
    """Tokenizes and packs a window of documents at a time. It shuffles the sequences, to spread a long document out."""

    def sequences(self, cursor: Cursor, shard: int = 0, workers: Workers | None = None) -> Iterator[PackedSequence]:
        order, item_orders = self._order(cursor, shard)
        first = cursor.get(cursors.SEQUENCE, 0)
        self._keep_blocks_open(cursor)
        with ExitStack() as stack:
            chunks = self._chunks(order, item_orders, cursor.get(cursors.WINDOW_START, 0))
            if self.sources.tokenizer:
                workers = workers or stack.enter_context(closing(Workers(self.sources.tokenizer, self.processes)))
                chunks = workers.tokenized(chunks)
            unreported: list[Overlong] = []  # From windows that have no sequence.
            held_out: list[int] = []
            for epoch, start, window in self._windows(chunks, order, cursor):
                place: Cursor = {cursors.WINDOW_START: start, cursors.WINDOW_SIZE: window.documents, **order.earlier}
                if self.split == "train":
                    place[cursors.LENGTHS] = windows.encode_lengths(window.lengths)
                if window.unread:
                    place[cursors.UNREAD] = window.unread
                sequences = window.sequences_in_shard(start, shard, *self.partitioning)
                if window.resized and first < len(sequences):
                    warn(
                        f"{window.resized:,} document(s) have changed in length since the checkpoint packed them, and "
                        f"are cut or padded to their old length. The next {len(sequences) - first:,} sequence(s) of "
                        "their stream can have few targets or none."
                    )
                overlong = windows.overlong_by_sequence(sequences, window.overlong)
                if sequences:
                    overlong[0] += unreported
                    unreported = []
                else:
                    unreported += window.overlong
                held_out += window.held_out
                passed = [held_out[number :: len(sequences)] for number in range(len(sequences))]
                held_out = [] if sequences else held_out
                for number in range(first, len(sequences)):
                    pieces = [piece for piece in sequences[number] if piece.start + 1 < len(piece.tokens)]
                    after = place | {cursors.SEQUENCE: number + 1}
                    segments = [piece.segment for piece in pieces]
                    yield PackedSequence(epoch, segments, after, pieces, overlong[number], passed[number])
                first = 0

    def _keep_blocks_open(self, cursor: Cursor) -> None:
        """Makes each source keep as many blocks open as all shards read from at once."""
        histories = (cursors.history(cursor, source.fingerprint) for source in self.group)
        needed = self.shards * max(most_open_blocks(self.partitioning, history) for history in histories)
        if needed > self.open_blocks:
            self.open_blocks = needed
            for source in self.group:
                source.keep_blocks(needed)

    def _fills_a_window(self, documents: int, characters: int) -> bool:
        return characters * self.open_windows >= WINDOW_CHARACTERS or documents * self.open_windows >= WINDOW_DOCUMENTS

    def _chunks(self, order: Interleaving, item_orders: list[Epochs], start: int) -> Iterator[tuple[_Chunk, list[Any]]]:
        """Yields each chunk from the position `start` on, with the contents of its documents that are not empty."""

        def read(position: int) -> tuple[_Document, Any]:
            number, place = order[position]
            source, items = self.group[number], item_orders[number]
            index = items.index(place)
            content = "" if index is None else source.read(index)
            epoch = items.epoch(place) if source.transforms else 0
            chat = content if isinstance(content, Conversation) else None
            size, is_held_out = size_in_characters(content), isinstance(content, HeldOut)
            return _Document(source, index, epoch, size, chat, items.unread(place), is_held_out), content

        most = FIRST_CHUNK
        for epoch, positions in self._spans(order, start):
            documents, contents, characters = [], [], 0
            for position, (document, content) in zip(positions, fetched(read, positions, self.remote), strict=True):
                documents.append(document)
                if document.characters:
                    contents.append(content)
                    characters += document.characters
                is_full = len(documents) == most or self._fills_a_window(len(documents), characters)
                if is_full or position == positions[-1]:
                    yield _Chunk(epoch, positions.stop, documents), contents
                    documents, contents, characters = [], [], 0
                    most = min(2 * most, WINDOW_DOCUMENTS)

    def _windows(
        self, chunks: Iterator[tuple[_Chunk, list[Any]]], order: Interleaving, cursor: Cursor
    ) -> Iterator[tuple[int, int, Window]]:
        """Yields each window with its epoch and its position. The first has as many documents as the cursor states."""
        start, stated = cursor.get(cursors.WINDOW_START, 0), cursor.get(cursors.WINDOW_SIZE)
        window, next_epoch = Window(self.config), order.end(order.epoch(start))
        saved_lengths = iter(windows.decode_lengths(cursor[cursors.LENGTHS]) if cursors.LENGTHS in cursor else ())

        def is_complete(position: int) -> bool:
            if stated:
                return window.documents == stated
            is_large = self._fills_a_window(window.documents, window.characters)
            if not self.fitted or (is_large and self.open_windows == 1 and window.length < windows.LONG_SEQUENCE):
                return is_large
            ends_an_epoch = position >= next_epoch and len(window.fit.sequences) >= EPOCH_SEQUENCES
            return (is_large or ends_an_epoch) and window.may_end

        for chunk, tokenized in chunks:
            remaining = iter(tokenized)
            for source, index, epoch, characters, conversation, unread, is_held_out in chunk.documents:
                tokens = next(remaining) if characters else np.zeros(0)
                tokens, kept = source.training_tokens(conversation, tokens, epoch, index)
                if kept is not None:
                    window.overlong.append(Overlong(source.number, index, skipped=not kept))
                if is_held_out:
                    window.held_out.append(source.number)
                saved_length = next(saved_lengths, None) if stated else None
                window.add(source.number, index, characters, tokens, conversation is not None, saved_length, unread)
                position = start + window.documents
                if position == chunk.span_end or is_complete(position):
                    yield chunk.epoch, start, window
                    start, stated, window = position, None, Window(self.config)
                    if start >= next_epoch:
                        next_epoch = order.end(order.epoch(start))

    def _identity(self) -> dict[str, Any]:
        identity = super()._identity() | self._settings("packing", "max_segments_per_seq", "use_truncation")
        if self.sources.tokenizer:
            identity["the tokenizer"] = self.sources.tokenizer.fingerprint
        if self.shards > 1:
            identity["document_streams"] = self.shards
        if self.fitted:
            identity[cursors.FITTED] = True
        if self.sources.template:
            identity[cursors.TEMPLATE] = self.sources.template.fingerprint
        if self.sources.transforms:
            identity[cursors.TRANSFORMS] = self.sources.transforms.identity
        if splits := [source.document_split for source in self.sources if source.document_split]:
            identity["eval_fraction"] = self.config.eval_fraction
            identity[cursors.HASHED_IDS] = any(split.hashes_ids for split in splits)
        return identity
