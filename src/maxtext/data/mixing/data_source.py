"""Opens the data sources of a mixture: their documents or sequences, and the orders in which those are read."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from maxtext.configs.schema import Data, Split
from maxtext.data import held_out, held_out_documents
from maxtext.data.batch import MaskedTokens, Tokens
from maxtext.data.held_out_documents import DocumentSplit
from maxtext.data.mixing.mixture_config import Entry, entries
from maxtext.data.mixing.order import BlockOrder, GrainOrder, OlmoCoreOrder, Order
from maxtext.data.readers import blocks, paths, scan
from maxtext.data.readers.blocks import TOGETHER
from maxtext.data.readers.conversations import StoredConversation
from maxtext.data.readers.corpus import File, open_corpus
from maxtext.data.readers.documents import BadRecords
from maxtext.data.readers.files import fetched
from maxtext.data.readers.olmo_index import open_index
from maxtext.data.readers.token_files import LabelMasks, TokenFiles
from maxtext.data.tokenization.tokenizers import Conversation, Tokenizer
from maxtext.data.transforms import DocumentTransforms, check_transformable
from maxtext.errors import InputError, note, quietly
from maxtext.specs.loss import MOST_SOURCES
from maxtext.storage.paths import user_path

if TYPE_CHECKING:
    from maxtext.data.chat.targets import Template


class HeldOut(str):
    """The empty text that training reads in place of a document that eval_fraction holds out."""


def size_in_characters(item: Any) -> int:
    """Returns the size of a text, a conversation or token ids. A token counts as 4 characters."""
    return len(item) * (4 if isinstance(item, np.ndarray | MaskedTokens) else 1)


class DataSources(list["DataSource"]):
    """All data sources of a split, with the tokenizer, chat template and transforms that they share."""

    def __init__(self, config: Data, split: Split, batch: int) -> None:
        files: Split = "train" if config.holds_out_documents else split  # The split whose files are read.
        self.bad_records, listed = BadRecords(config.max_bad_records), entries(config, files)
        if split == "train" and len(listed) > MOST_SOURCES:
            note(f"only the first {MOST_SOURCES:,} of the mixture's {len(listed):,} sources log data/NAME/loss")
        configs = [config.updated(entry.own) for entry in listed]
        for entry, own in zip(listed, configs, strict=True):
            if split == "train":
                check_transformable(own, entry.name)
            if config.holds_out_documents:
                held_out_documents.check_documents(own, entry.name)
        self.tokenizer = Tokenizer(config) if any(own.tokenizes(files) for own in configs) else None
        self.transforms = None
        if split == "train" and config.document_transforms:
            self.transforms = DocumentTransforms(config, self.tokenizer)
        self.template = None
        if self.tokenizer and any(own.use_sft for own in configs):
            from maxtext.data.chat.targets import Template  # Only conversations need Jinja.

            self.template = Template(config, self.tokenizer)
        chats = config.sft_train_on_completion_only or config.chat_template_path or config.chat_template
        if chats and not self.template and split == "train" and config.grain_train_mixture_config_path:
            note("no source has use_sft, so sft_train_on_completion_only and chat templates are without effect")
        if files != split:
            with quietly():  # Training has said what there is to say of these files.
                pairs = zip(listed, configs, strict=True)
                training = [DocumentSource(self, entry, own, files, batch) for entry, own in pairs]
            self.append(HeldOutSource(self, training, config, batch))
            return
        for entry, own in zip(listed, configs, strict=True):
            kind = DocumentSource if own.reads_documents else SequenceSource
            source = kind(self, entry, own, split, batch)
            if own.dataset_type != config.dataset_type:  # Their sequences are numbered by their length.
                source.fingerprint += f"x{config.max_target_length}"
            source.key = source.fingerprint + "+" * sum(other.fingerprint == source.fingerprint for other in self)
            self.append(source)


class DataSource:
    """One weighted entry of a mixture. Its items are documents, or the sequences of token files."""

    items: Any  # It has a length, and a document or a sequence at each index.
    files: Sequence[File]
    fingerprint: str
    key: str  # What a cursor calls it. That follows from its contents, so files can be moved and sources renamed.
    remote: bool
    template: "Template | None" = None
    blocks: list[int] | None = None  # The bounds of its blocks, if an item can be read only with its block.
    document_split: DocumentSplit | None = None  # Under eval_fraction.

    def __init__(self, others: DataSources, entry: Entry, config: Data, split: Split, batch: int) -> None:
        self.number, self.entry, self.config, self.split, self.batch = len(others), entry, config, split, batch
        self.name, self.weights = entry.name, entry.weights
        self.transforms = others.transforms
        # Held-out data is read once, in order.
        self.epochs = config.num_epoch if split == "train" else 1
        self.seed = config.data_shuffle_seed if split == "train" and config.enable_data_shuffling else None

    def __len__(self) -> int:
        return len(self.items)

    def read(self, index: int) -> Any:
        """Returns an item: text or a `Conversation` to tokenize, or token ids."""
        return self.items[index]

    def training_tokens(self, document: Any, ids: Any, epoch: int, index: int) -> tuple[Tokens, float | None]:
        """Returns the tokens to train on, from a document's `ids`: transformed, or shortened if it is a conversation.

        The second result is the share of a shortened conversation's answers that are kept, and otherwise None.
        """
        if self.transforms and len(ids):
            return self.transforms.apply(ids, self.key, epoch, index), None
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
        """Returns the reading order of `count` items, in blocks with these `starts`.

        Both differ from the source's own when they describe its files before a change.
        """
        if starts and self.seed is not None:
            return BlockOrder(starts, together, self.epochs, self.seed)
        return GrainOrder(count, self.epochs, self.seed)

    @cached_property
    def per_epoch(self) -> int:
        """The number of items that an epoch reads."""
        return len(self.order(len(self), None)) // self.epochs

    def keep_blocks(self, count: int) -> None:
        """Sets how many blocks stay open, if the source is read by blocks."""
        if isinstance(self.items, blocks.Blocks):
            self.items = blocks.Blocks(self.items.blocks, self.items.cache, max(count, TOGETHER))

    def has_conversations(self) -> bool:
        """Returns whether a sample of the items has a conversation."""
        return any(isinstance(item, Conversation) for _, item in self.sample(256, math.inf))

    def place(self, index: int) -> str:
        """Returns the file and the number under which a user finds an item."""
        for file in self.files:
            if index < file.documents:
                break
            index -= file.documents
        return f"{file.name}, {'document' if self.config.reads_documents else 'sequence'} {index + 1}"

    def sample(self, most: int, characters: float) -> Iterator[tuple[int, Any]]:
        """Yields evenly spread items with their indices, up to either limit. It leaves bad records for the run."""

        def item(index: int) -> tuple[int, Any] | None:
            with suppress(InputError):
                return index, self.read(index)
            return None

        indices = itertools.islice(scan.spread(len(self)), most)
        items = self._sample_blocks(most) if self.blocks else filter(None, fetched(item, indices, self.remote))
        for index, content in items:
            yield index, content
            characters -= len(content)
            if characters <= 0:
                return

    def _sample_blocks(self, most: int) -> Iterator[tuple[int, Any]]:
        """Yields the first documents of a few blocks, taking the blocks in turn."""
        count = len(self.items.blocks)
        chosen = range(0, count, -(-count // blocks.SAMPLED_BLOCKS))
        with suppress(InputError):
            for index, document in itertools.islice(self.items.in_turn(chosen), most):
                yield index, self._rendered(document, index)

    def _rendered(self, document: Any, index: int) -> Any:
        return document


class DocumentSource(DataSource):
    """A data source of documents, which are packed into sequences."""

    def __init__(self, others: DataSources, entry: Entry, config: Data, split: Split, batch: int) -> None:
        super().__init__(others, entry, config, split, batch)
        corpus = open_corpus(config, split, entry.patterns, others.bad_records)
        self.items, self.remote, self.files = corpus
        self.fingerprint, self.bad_records = self.items.fingerprint, others.bad_records
        self.template = others.template if config.use_sft else None
        if isinstance(self.items, blocks.Blocks) and self.items.in_order:
            self.blocks = self.items.starts
        if config.holds_out_documents:
            self.document_split = DocumentSplit(config, self.name, corpus)
            self.document_split.check_some_are_left()

    def read(self, index: int) -> Any:
        return self._rendered(self.items[index], index)

    def _rendered(self, document: Any, index: int) -> Any:
        """Empties a held-out document, and renders a conversation with the chat template. Any other stays as it is."""
        if self.document_split and self.document_split.holds_out(index, document):
            return HeldOut()
        if not (self.template and isinstance(document, StoredConversation)):
            return document
        try:
            return self.template.render(document, "This conversation")
        except InputError as error:
            self.bad_records.add(f"{self.place(index)}: {error}")
            return ""


class HeldOutSource(DocumentSource):
    """The documents that eval_fraction holds out of all `training` sources, as one source to score."""

    def __init__(self, others: DataSources, training: Sequence[DocumentSource], config: Data, batch: int) -> None:
        DataSource.__init__(self, others, Entry("eval_fraction", "", (1,), {}), config, "eval", batch)
        self.origins: list[tuple[DocumentSource, int]] = []  # The source of each document, and its index there.

        def documents() -> Iterator[Any]:
            splits = [source.document_split for source in training if source.document_split]
            for number, index, document in held_out_documents.to_score(config, splits, batch):
                self.origins.append((training[number], index))
                yield document

        self.items, self.remote, self.files = blocks.Spool(documents(), user_path(config.data_cache_dir)), False, ()
        self.fingerprint = self.key = self.items.fingerprint
        self.template, self.bad_records = others.template, others.bad_records

    def place(self, index: int) -> str:
        source, index_there = self.origins[index]
        return source.place(index_there)


class SequenceSource(DataSource):
    """A data source of token files, which are cut into sequences."""

    def __init__(self, others: DataSources, entry: Entry, config: Data, split: Split, batch: int) -> None:
        super().__init__(others, entry, config, split, batch)
        key = entry.name if entry.own.get("dataset_type") else config.files_key(split)
        length = config.max_target_length
        if split == "train" and config.olmo_index_path and not entry.patterns:
            name, files = f"olmo_index_path={config.olmo_index_path}", open_index(config)
            listed = [*files.paths]
            kept = held_out.trainable(config, name, listed, can_leave_out=False)
        else:
            name = f"{key}={entry.patterns}"
            listed = paths.expand(key, entry.patterns, repeat=config.read_repeated_files)
            kept = held_out.trainable(config, name, listed) if split == "train" else [*range(len(listed))]
            files = TokenFiles([listed[n] for n in kept], config.olmo_token_dtype, config)
        if not len(files):
            raise InputError(f"{name} has no file of max_target_length={length} tokens or more.")
        paths.report_empty(files.too_short(), f"fewer than {length * files.run} tokens")
        if self._as_olmo_core and len(files) < batch:
            raise InputError(f"{name} has {len(files)} sequences, fewer than a batch of {batch}. Add data.")
        self.items, self.remote, self.fingerprint, self.masks = files, files.remote, files.fingerprint, None
        described = zip(files.paths, np.diff(files.starts).tolist(), files.checksums, strict=True)
        self.files = [File(str(path), sequences, str(checksum)) for path, sequences, checksum in described]
        if split == "train" and config.olmo_label_mask_files:
            masks = paths.expand("olmo_label_mask_files", config.olmo_label_mask_files, repeat=True)
            self.masks = LabelMasks([masks[n] for n in kept] if len(masks) == len(listed) else masks, files, config)
            self.fingerprint = hashlib.sha256((files.fingerprint + self.masks.fingerprint).encode()).hexdigest()

    def read(self, index: int) -> Tokens:
        ids = self.items[index]
        return MaskedTokens(ids, self.masks[index]) if self.masks else ids

    def order(self, count: int, starts: Sequence[int] | None, together: int = TOGETHER) -> Order:
        if self._as_olmo_core:
            return OlmoCoreOrder(count, self.epochs, self.seed, self.batch, self.items.run)
        return super().order(count, starts)

    @property
    def _as_olmo_core(self) -> bool:
        return self.config.token_order == "olmo_core" and self.split == "train"
