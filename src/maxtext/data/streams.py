"""Streams of rows: synthetic, of token files, and of documents. One starts again from the cursor of any row."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data import mixing, packing, paths
from maxtext.data.batch import NO_TARGET, Row
from maxtext.data.corpus import open_corpus
from maxtext.data.cursors import Cursor
from maxtext.data.mixing import Mixture, Part
from maxtext.data.order import OlmoCoreOrder, Order, grain_order
from maxtext.data.sources.documents import Document
from maxtext.data.sources.files import fetched
from maxtext.data.sources.olmo_index import open_index
from maxtext.data.sources.token_files import TokenFiles
from maxtext.data.tokenizers import Tokenizer
from maxtext.data.workers import Workers
from maxtext.errors import InputError

Split = Literal["train", "eval"]
# Documents are packed a window at a time, in which a ready token counts as 4 characters. Both limits decide the order
# of rows, so they are part of the checkpoint format.
WINDOW_CHARACTERS, WINDOW_DOCUMENTS = 2**22, 2**14


class Item(NamedTuple):
    epoch: int
    row: Row
    cursor: Cursor  # Of what follows the row.


class Stream(Protocol):
    identity: dict[str, Any]  # Everything that decides the rows, under the keys that set it.
    total_batches: int | None  # None if it is not known in advance.

    def rows(self, cursor: Cursor) -> Iterator[Item]: ...


def _epochs_and_seed(config: Data, split: Split) -> tuple[int, int | None]:
    """Held-out data is read once, in order."""
    if split == "eval":
        return 1, None
    return config.num_epoch, config.data_shuffle_seed if config.enable_data_shuffling else None


def _identity(config: Data, *keys: str) -> dict[str, Any]:
    keys = ("dataset_type", "max_target_length", "enable_data_shuffling", "data_shuffle_seed", *keys)
    return {key: getattr(config, key) for key in keys}


class SyntheticStream:
    """One batch of random tokens, which training repeats for ever."""

    def __init__(self, config: Data, split: Split, batch: int) -> None:
        length = config.max_target_length
        random = np.random.default_rng([config.data_shuffle_seed, split == "eval"])
        tokens = random.integers(config.vocab_size, size=(batch, length + 1), dtype=np.int32)
        piece = -(-length // config.max_segments_per_seq) if config.packed else length
        self.batch = [list(packing.split(row, piece, truncate=False)) for row in tokens]
        self.identity: dict[str, Any] = {"dataset_type": config.dataset_type}
        self.total_batches = None if split == "train" else max(config.eval_steps, 1)

    def rows(self, cursor: Cursor) -> Iterator[Item]:
        epochs = itertools.islice(itertools.count(), self.total_batches)
        return (Item(epoch, row, {}) for epoch in epochs for row in self.batch)


class _Unread(Sequence[np.ndarray]):
    """A row of one piece, which only the host that needs it reads."""

    def __init__(self, read: Callable[[], np.ndarray]) -> None:
        self.read = read

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[np.ndarray]:
        yield self.read()

    def __getitem__(self, index: Any) -> Any:
        return [self.read()][index]


class TokenStream:
    def __init__(self, config: Data, split: Split, batch: int) -> None:
        key, length = config.files_key(split), config.max_target_length
        self.epochs, seed = _epochs_and_seed(config, split)
        self.sources: list[tuple[TokenFiles, Order]] = []
        self.parts = []
        for patterns, weight in (shares := paths.mixture(config, split)):
            if split == "train" and config.olmo_index_path:
                name, files = f"olmo_index_path={config.olmo_index_path}", open_index(config)
            else:
                name = f"{key}={patterns}"
                listed = paths.expand(key, patterns, repeat=config.read_repeated_files)
                files = TokenFiles(listed, config.olmo_token_dtype, config)
            if not len(files):
                raise InputError(f"{name} has no file of max_target_length={length} tokens or more.")
            paths.report_empty(files.without_rows(), f"fewer than {length * files.run} tokens")
            order = grain_order(len(files), self.epochs, seed)
            if config.token_order == "olmo_core" and split == "train":
                if len(files) < batch:
                    raise InputError(f"{name} has {len(files)} rows, fewer than a batch of {batch}. Add data.")
                order = OlmoCoreOrder(len(files), self.epochs, seed, batch, files.run)
            self.sources.append((files, order))
            self.parts.append(Part(files.fingerprint, weight, len(order) // self.epochs))
        self.files, self.order = self.sources[0]
        self.remote = any(files.remote for files, _ in self.sources)
        self.identity = _identity(config, "token_order", "olmo_max_target_sequence_length")
        self.identity[key] = mixing.identity(self.parts)
        mixing.announce(self.parts, [share.patterns for share in shares])
        self.epoch_rows = len(Mixture(self.parts, {}).stretch(0, self.epochs)[1])
        self.total_batches: int | None = -(-self.epoch_rows // batch) * (1 if len(shares) > 1 else self.epochs)

    def rows(self, cursor: Cursor) -> Iterator[Item]:
        mixture, start = Mixture(self.parts, cursor), cursor.get("row", 0)
        epoch, positions = mixture.stretch(start, self.epochs)
        while positions:
            for position in positions:
                row = _Unread(partial(self._read, mixture, position))
                yield Item(epoch, row, {"row": position + 1, **mixture.earlier})
            epoch, positions = mixture.stretch(positions.stop, self.epochs)

    def _read(self, mixture: Mixture, position: int) -> np.ndarray:
        source, place = mixture[position]
        files, order = self.sources[source]
        return np.concatenate([files[order[place]], [NO_TARGET]], dtype=np.int32)


class TextStream:
    """Reads a window of documents, tokenizes and packs it, and shuffles its rows, so a long document is spread out."""

    total_batches: int | None = None

    def __init__(self, config: Data, split: Split, batch: int) -> None:
        self.config, self.key = config, config.files_key(split)
        self.lanes = config.document_streams if split == "train" else 1
        self.processes = config.grain_worker_count if split == "train" else config.grain_worker_count_eval
        self.shares = paths.mixture(config, split)
        self.tokenizer = Tokenizer(config) if config.tokenizes(split) else None
        self.corpora = [open_corpus(config, split, patterns) for patterns, _ in self.shares]
        self.epochs, self.seed = _epochs_and_seed(config, split)
        self.documents, self.order = self.corpora[0].documents, self.corpora[0].order(self.epochs, self.seed)
        if (fewest := min(len(corpus.documents) for corpus in self.corpora)) < self.lanes:
            raise InputError(f"document_streams={self.lanes} is more than a source's {fewest} documents. Lower it.")
        self.identity = _identity(config, "packing", "max_segments_per_seq", "use_truncation")
        self.identity[self.key] = mixing.identity(self._parts(0))
        mixing.announce(self._parts(0), [share.patterns for share in self.shares])
        self.identity |= {"the tokenizer": self.tokenizer.fingerprint} if self.tokenizer else {}
        self.identity |= {"document_streams": self.lanes} if self.lanes > 1 else {}

    def rows(self, cursor: Cursor, lane: int = 0) -> Iterator[Item]:
        """Each lane has its own stretch of every epoch's order."""
        mixture, first = Mixture(self._parts(lane), cursor), cursor.get("row", 0)
        with ExitStack() as stack:
            windows: Iterator[tuple[Item, Any]] = self._windows(mixture, cursor, lane)
            if self.tokenizer:
                windows = stack.enter_context(closing(Workers(self.tokenizer, self.processes))).tokenized(windows)
            for (epoch, _, window), documents in windows:
                rows = self._packed(documents, window["document"])
                for index in range(first, len(rows)):
                    yield Item(epoch, rows[index], {**window, "row": index + 1, **mixture.earlier})
                first = 0

    def _parts(self, lane: int) -> list[Part]:
        sources = zip(self.corpora, self.shares, strict=True)
        return [Part(x.fingerprint, weight, len(self._stretch(len(x), lane))) for (x, _), (_, weight) in sources]

    def _stretch(self, documents: int, lane: int) -> range:
        return range(documents * lane // self.lanes, documents * (lane + 1) // self.lanes)

    def _windows(self, mixture: Mixture, cursor: Cursor, lane: int) -> Iterator[tuple[Item, list[Document]]]:
        """Each with its epoch and cursor. A mixture's last says where it ends, as num_epoch may be raised."""
        readers = [corpus.reader() for corpus in self.corpora]
        orders = [corpus.order(self.epochs, self.seed) for corpus in self.corpora]
        sizes, remote = [len(reader) for reader in readers], any(corpus.remote for corpus in self.corpora)
        stretches = [self._stretch(size, lane) for size in sizes]

        def document(position: int) -> Document:
            source, place = mixture[position]
            epoch, index = divmod(place, len(stretches[source]))
            return readers[source][orders[source][epoch * sizes[source] + stretches[source][index]]]

        epoch, positions = mixture.stretch(start := cursor.get("document", 0), self.epochs)
        positions = positions[: cursor.get("documents")]
        while positions:
            window, characters = [], 0
            for found in fetched(document, positions, remote):
                window.append(found)
                characters += len(found) * (1 if self.tokenizer else 4)
                if characters >= WINDOW_CHARACTERS or len(window) == WINDOW_DOCUMENTS:
                    yield Item(epoch, (), {"document": start}), list(filter(len, window))
                    start, window, characters = start + len(window), [], 0
            if window:
                cut = {"documents": len(window)} if len(readers) > 1 else {}
                yield Item(epoch, (), {"document": start, **cut}), list(filter(len, window))
            epoch, positions = mixture.stretch(start := positions.stop, self.epochs)

    def _packed(self, documents: Sequence[np.ndarray], start: int) -> Sequence[Row]:
        config, length = self.config, self.config.max_target_length
        pieces = (piece for tokens in documents for piece in packing.split(tokens, length, config.use_truncation))
        rows = packing.pack(pieces, length, config.max_segments_per_seq if config.packing else 1)
        if self.seed is None:
            return rows
        # RandomState, because NumPy promises never to change its numbers.
        return [
            rows[index] for index in np.random.RandomState([self.seed, *divmod(start, 2**32)]).permutation(len(rows))
        ]
