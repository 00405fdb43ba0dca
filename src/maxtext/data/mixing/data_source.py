"""A source of a mixture, opened: its documents or rows of tokens, and the orders in which they are read."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data import held_out
from maxtext.data.batch import masked
from maxtext.data.mixing.mixture_config import Entry, entries
from maxtext.data.mixing.order import BlockOrder, OlmoCoreOrder, Order, grain_order
from maxtext.data.readers import blocks, paths
from maxtext.data.readers.blocks import TOGETHER
from maxtext.data.readers.conversations import MARK
from maxtext.data.readers.corpus import File, open_corpus
from maxtext.data.readers.documents import BadRecords
from maxtext.data.readers.files import fetched
from maxtext.data.readers.olmo_index import open_index
from maxtext.data.readers.token_files import LabelMasks, TokenFiles
from maxtext.data.tokenization.tokenizers import Conversation, Tokenizer
from maxtext.errors import InputError, note

if TYPE_CHECKING:
    from maxtext.data.chat.targets import Template

Split = Literal["train", "eval"]


class DataSources(list["DataSource"]):
    """All sources of a split, with what they share."""

    def __init__(self, config: Data, split: Split, batch: int) -> None:
        self.bad_records, listed = BadRecords(config.max_bad_records), entries(config, split)
        configs = [config.updated(entry.own) for entry in listed]
        self.tokenizer = Tokenizer(config) if any(own.tokenizes(split) for own in configs) else None
        self.template = None
        if self.tokenizer and any(own.use_sft for own in configs):
            from maxtext.data.chat.targets import Template  # Only conversations need Jinja.

            self.template = Template(config, self.tokenizer)
        chats = config.sft_train_on_completion_only or config.chat_template_path or config.chat_template
        if chats and not self.template and split == "train" and config.grain_train_mixture_config_path:
            note("no source has use_sft, so sft_train_on_completion_only and chat templates are without effect")
        for entry, own in zip(listed, configs, strict=True):
            self.append((DocumentSource if own.reads_documents else SequenceSource)(self, entry, own, split, batch))
            if own.dataset_type != config.dataset_type:  # Their rows are numbered by their length.
                self[-1].fingerprint += f"x{config.max_target_length}"

    @property
    def keys(self) -> list[str]:
        """What a cursor calls each. That follows from its contents, so files can be moved and sources renamed."""
        prints = [supply.fingerprint for supply in self]
        return [own + "+" * prints[:number].count(own) for number, own in enumerate(prints)]


class DataSource:
    items: Any  # What has a length, and an item at each index.
    files: Sequence[File]
    fingerprint: str
    remote: bool
    template: "Template | None" = None
    blocks: list[int] | None = None  # Where each starts, and the last ends, if an item is read only with its block.

    def __init__(self, others: DataSources, entry: Entry, config: Data, split: Split, batch: int) -> None:
        self.number, self.entry, self.config, self.split, self.batch = len(others), entry, config, split, batch
        self.name, self.weights = entry.name, entry.weights
        # Held-out data is read once, in order.
        self.epochs = config.num_epoch if split == "train" else 1
        self.seed = config.data_shuffle_seed if split == "train" and config.enable_data_shuffling else None

    def __len__(self) -> int:
        return len(self.items)

    def read(self, index: int) -> Any:
        """Text or a `Conversation` to tokenize, or ids."""
        return self.items[index]

    def fitted(self, document: Any, ids: np.ndarray) -> tuple[np.ndarray, float | None]:
        """Returns the ids to train on, and for a conversation that is too long the share of its answers in them."""
        if self.keeps_whole_turns and isinstance(document, Conversation):
            assert self.template
            if len(ids) > (most := self.config.max_target_length + 1):
                return self.template.shortened(document, most)
        return ids, None

    @cached_property
    def keeps_whole_turns(self) -> bool:
        """Whether a conversation that is too long loses its last turns, and is neither split nor truncated."""
        return bool(self.template) and self.config.chat_version > 1 and not self.config.use_truncation

    def order(self, count: int, starts: Sequence[int] | None, together: int = TOGETHER) -> Order:
        """Of so many items, in blocks with these `starts`. Before a file was mended, they were other than now."""
        if starts and self.seed is not None:
            return BlockOrder(starts, together, self.epochs, self.seed)
        return grain_order(count, self.epochs, self.seed)

    @cached_property
    def per_epoch(self) -> int:
        return len(self.order(len(self), None)) // self.epochs

    def keep_blocks(self, count: int) -> None:
        """How many to have at hand, if it is read by blocks."""
        if isinstance(self.items, blocks.Blocks):
            self.items = blocks.Blocks(self.items.blocks, self.items.cache, max(count, TOGETHER))

    def has_conversations(self) -> bool:
        return any(isinstance(item, Conversation) for _, item in self.sample(256, math.inf))

    def place(self, index: int) -> str:
        """Where a user finds an item."""
        for file in self.files:
            if index < file.documents:
                break
            index -= file.documents
        return f"{file.name}, {'document' if self.config.reads_documents else 'row'} {index + 1}"

    def sample(self, most: int, characters: float) -> Iterator[tuple[int, Any]]:
        """Evenly spread items with their indices, until either limit. A bad record is left for the run to meet."""

        def item(index: int) -> tuple[int, Any] | None:
            with suppress(InputError):
                return index, self.read(index)
            return None

        stride = next(n for n in itertools.count(int(0.618 * len(self))) if math.gcd(n, len(self)) == 1)
        indices = (number * stride % len(self) for number in range(min(most, len(self))))
        for found in self._of_blocks(most) if self.blocks else filter(None, fetched(item, indices, self.remote)):
            yield found
            if (characters := characters - len(found[1])) <= 0:
                return

    def _of_blocks(self, most: int) -> Iterator[tuple[int, Any]]:
        """The first documents of a few blocks, in turn."""
        every = self.items.blocks
        chosen = range(0, len(every), -(-len(every) // blocks.SAMPLED_BLOCKS))
        readers = [enumerate(every[number].read(), self.items.starts[number]) for number in chosen]
        with suppress(InputError):
            for index, document in itertools.islice(
                filter(None, itertools.chain.from_iterable(itertools.zip_longest(*readers))), most
            ):
                yield index, self._written(document, index)

    def _written(self, document: Any, index: int) -> Any:
        return document


class DocumentSource(DataSource):
    def __init__(self, others: DataSources, entry: Entry, config: Data, split: Split, batch: int) -> None:
        super().__init__(others, entry, config, split, batch)
        self.items, self.remote, self.files = open_corpus(config, split, entry.patterns, others.bad_records)
        self.fingerprint, self.bad_records = self.items.fingerprint, others.bad_records
        self.template = others.template if config.use_sft else None
        if isinstance(self.items, blocks.Blocks) and self.items.in_order:
            self.blocks = self.items.starts

    def read(self, index: int) -> Any:
        return self._written(self.items[index], index) if self.template else self.items[index]

    def _written(self, document: Any, index: int) -> Any:
        if not (self.template and isinstance(document, str) and document.startswith(MARK)):
            return document
        try:
            return self.template.written(document, "This conversation")
        except InputError as error:
            self.bad_records.add(f"{self.place(index)}: {error}")
            return ""


class SequenceSource(DataSource):
    def __init__(self, others: DataSources, entry: Entry, config: Data, split: Split, batch: int) -> None:
        super().__init__(others, entry, config, split, batch)
        key = entry.name if entry.own.get("dataset_type") else config.files_key(split)
        length = config.max_target_length
        if split == "train" and config.olmo_index_path and not entry.patterns:
            name, files = f"olmo_index_path={config.olmo_index_path}", open_index(config)
            listed = [*files.paths]
            kept = held_out.trainable(config, name, listed, can_leave_out=False)
        else:
            name, listed = (
                f"{key}={entry.patterns}",
                paths.expand(key, entry.patterns, repeat=config.read_repeated_files),
            )
            kept = held_out.trainable(config, name, listed) if split == "train" else [*range(len(listed))]
            files = TokenFiles([listed[n] for n in kept], config.olmo_token_dtype, config)
        if not len(files):
            raise InputError(f"{name} has no file of max_target_length={length} tokens or more.")
        paths.report_empty(files.without_rows(), f"fewer than {length * files.run} tokens")
        if self._as_olmo_core and len(files) < batch:
            raise InputError(f"{name} has {len(files)} rows, fewer than a batch of {batch}. Add data.")
        self.items, self.remote, self.fingerprint, self.masks = files, files.remote, files.fingerprint, None
        described = zip(files.paths, np.diff(files.starts).tolist(), files.checksums, strict=True)
        self.files = [File(str(path), rows, str(checksum)) for path, rows, checksum in described]
        if split == "train" and config.olmo_label_mask_files:
            masks = paths.expand("olmo_label_mask_files", config.olmo_label_mask_files, repeat=True)
            self.masks = LabelMasks([masks[n] for n in kept] if len(masks) == len(listed) else masks, files, config)
            self.fingerprint = hashlib.sha256((files.fingerprint + self.masks.fingerprint).encode()).hexdigest()

    def read(self, index: int) -> np.ndarray:
        ids = self.items[index]
        return np.where(self.masks[index], ids, masked(ids)) if self.masks else ids

    def order(self, count: int, starts: Sequence[int] | None, together: int = TOGETHER) -> Order:
        if self._as_olmo_core:
            return OlmoCoreOrder(count, self.epochs, self.seed, self.batch, self.items.run)
        return super().order(count, starts)

    @property
    def _as_olmo_core(self) -> bool:
        return self.config.token_order == "olmo_core" and self.split == "train"
