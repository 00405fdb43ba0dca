"""Streams of rows, one class a `dataset_type`. A stream can start again from the cursor that came with any row."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from maxtext.configs.files import user_path
from maxtext.configs.schema import Data
from maxtext.data import packing, paths
from maxtext.data.batch import NO_TARGET, Row
from maxtext.data.order import OlmoCoreOrder, Order, grain_order
from maxtext.data.sources.documents import Documents, Source
from maxtext.data.sources.jsonl import JsonlFile
from maxtext.data.sources.olmo_index import open_index
from maxtext.data.sources.text import TextFile
from maxtext.data.sources.token_files import TokenFiles
from maxtext.data.tokenizers import Tokenizer
from maxtext.errors import InputError

Cursor = dict[str, int]  # Empty at the start.
Split = Literal["train", "eval"]
# Text is packed a window at a time. Both limits decide the order of rows, so they are part of the checkpoint format.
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


class TokenStream:
    def __init__(self, config: Data, split: Split, batch: int) -> None:
        key, length = config.files_key(split), config.max_target_length
        if split == "train" and config.olmo_index_path:
            key, self.files = "olmo_index_path", open_index(config)
        else:
            self.files = TokenFiles(paths.expand(key, getattr(config, key)), config.olmo_token_dtype, config)
        if not len(self.files):
            raise InputError(f"{key}={getattr(config, key)} has no file of max_target_length={length} tokens or more.")
        self.identity = _identity(config, "token_order", "olmo_max_target_sequence_length")
        self.identity[config.files_key(split)] = self.files.fingerprint
        epochs, seed = _epochs_and_seed(config, split)
        self.order: Order
        if config.token_order == "olmo_core" and split == "train":
            if len(self.files) < batch:
                raise InputError(f"{key} has {len(self.files)} rows, fewer than a batch of {batch}. Add data.")
            self.order = OlmoCoreOrder(len(self.files), epochs, seed, batch, self.files.run)
        else:
            self.order = grain_order(len(self.files), epochs, seed)
        self.epoch_rows = len(self.order) // epochs
        self.total_batches: int | None = epochs * -(-self.epoch_rows // batch)

    def rows(self, cursor: Cursor) -> Iterator[Item]:
        for position in range(cursor.get("row", 0), len(self.order)):
            row = [np.append(self.files[self.order[position]], NO_TARGET)]
            yield Item(position // self.epoch_rows, row, {"row": position + 1})


class TextStream:
    """Reads a window of documents, tokenizes and packs it, and shuffles its rows, so a long document is spread out."""

    total_batches: int | None = None

    def __init__(self, config: Data, split: Split, batch: int) -> None:
        self.config, self.key = config, config.files_key(split)
        files = paths.expand(self.key, getattr(config, self.key))
        self.tokenizer = Tokenizer(config)
        self.documents = Documents([self._open(path, f"{split}_data_columns") for path in files])
        if not len(self.documents):
            raise InputError(
                f"{self.key}={getattr(config, self.key)} holds no text. Give files with documents in them."
            )
        epochs, self.seed = _epochs_and_seed(config, split)
        self.order = grain_order(len(self.documents), epochs, self.seed)
        self.identity = _identity(config, "packing", "max_segments_per_seq", "use_truncation")
        self.identity |= {self.key: self.documents.fingerprint, "the tokenizer": self.tokenizer.fingerprint}

    def _open(self, path: Path, column_key: str) -> Source:
        if self.config.grain_file_type.lower() == "text":
            return TextFile(path)
        cache = user_path(self.config.data_cache_dir)
        return JsonlFile(path, getattr(self.config, column_key)[0], column_key, cache)

    def rows(self, cursor: Cursor) -> Iterator[Item]:
        start, first = cursor.get("document", 0), cursor.get("row", 0)
        while start < len(self.order):
            rows, end = self._window(start)
            for index in range(first, len(rows)):
                yield Item(start // len(self.documents), rows[index], {"document": start, "row": index + 1})
            start, first = end, 0

    def _window(self, start: int) -> tuple[list[Row], int]:
        """The rows of the window at position `start`, and where the next begins. None spans two epochs."""
        config, texts, characters = self.config, [], 0
        epoch_end = start + len(self.documents) - start % len(self.documents)
        for position in range(start, min(start + WINDOW_DOCUMENTS, epoch_end)):
            texts.append(self.documents[self.order[position]])
            characters += len(texts[-1])
            if characters >= WINDOW_CHARACTERS:
                break
        length = config.max_target_length
        documents = self.tokenizer.documents(texts)
        pieces = (piece for tokens in documents for piece in packing.split(tokens, length, config.use_truncation))
        rows: list[Row] = list(packing.pack(pieces, length, config.max_segments_per_seq if config.packing else 1))
        if self.seed is not None:
            # RandomState, because NumPy promises never to change its numbers.
            order = np.random.RandomState([self.seed, *divmod(start, 2**32)]).permutation(len(rows))
            rows = [rows[index] for index in order]
        return rows, start + len(texts)
