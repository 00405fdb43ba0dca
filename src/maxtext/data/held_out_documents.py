"""Holds out the documents whose hash is below eval_fraction.

Only a document's content decides, so all of its copies go together, whatever their files, the seed and the hosts.
Training skips such a document when it meets it, and so needs no pass over the data.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data.readers import hashes, scan
from maxtext.data.readers.conversations import StoredConversation
from maxtext.data.readers.corpus import Corpus
from maxtext.data.readers.documents import Document
from maxtext.data.readers.files import Ranges
from maxtext.data.readers.megatron import MegatronFile
from maxtext.data.tokenization import prepared
from maxtext.errors import InputError, note, warn
from maxtext.storage.paths import user_path

CHARACTERS_A_TOKEN = 8  # More than tokenizers reach, so that the documents that are collected fill eval_steps.
# Without eval_steps, so many documents are searched, or more if the fraction needs that to find about FEWEST_FOUND.
SEARCHED_DOCUMENTS, FEWEST_FOUND = 200_000, 1000


class DocumentSplit:
    """Tells the held-out documents of one data source from those to train on."""

    def __init__(self, config: Data, name: str, corpus: Corpus) -> None:
        self.fraction, self.name, self.corpus = config.eval_fraction, name, corpus
        self.lowest = math.inf  # The lowest hash that `held_out` has met.
        shards = [file for file in getattr(corpus.documents, "sources", ()) if isinstance(file, MegatronFile)]
        self._starts = [0, *itertools.accumulate(map(len, shards))]
        cache = user_path(config.data_cache_dir)
        self._stored: list[Ranges | None] = [hashes.stored(file.data.path, len(file), cache) for file in shards]
        without = [file.data.path for file, stored in zip(shards, self._stored, strict=True) if not stored]
        # Whether some documents are known only by their token ids, so that a copy as text has another hash.
        self.hashes_ids = bool(without) if shards else not config.tokenizes("train")
        self.shards_without_hashes = without

    def holds_out(self, index: int, document: Document) -> bool:
        """Returns whether the document at an index is held out. An empty one never is."""
        return len(document) > 0 and self._hash(index, document) < self.fraction

    def to_train_on(self) -> Iterator[Document]:
        """Yields each document that is neither held out nor empty."""
        found = scan.documents(self.corpus)
        return (document for index, document in found if len(document) and not self.holds_out(index, document))

    def check_some_are_left(self) -> None:
        if next(self.to_train_on(), None) is None:
            raise InputError(
                f"eval_fraction={self.fraction:g} leaves none of the {len(self.corpus.documents):,} document(s) of "
                f"{self.name} to train on. Lower it, or split the text into more documents."
            )

    def held_out(self) -> Iterator[tuple[float, int, Document]]:
        """Yields each held-out document after the share of the source that was searched before it, and its index."""

        def is_known_to_train(index: int) -> bool:
            if (stored := self._stored_hash(index)) is None:
                return False
            self.lowest = min(self.lowest, stored)
            return stored >= self.fraction

        for number, (index, document) in enumerate(scan.documents(self.corpus, is_known_to_train)):
            if len(document):
                self.lowest = min(self.lowest, value := self._hash(index, document))
                if value < self.fraction:
                    yield number / len(self.corpus.documents), index, document

    def _hash(self, index: int, document: Document) -> float:
        stored = self._stored_hash(index)
        return hashes.as_fraction(hashes.of_document(document)) if stored is None else stored

    def _stored_hash(self, index: int) -> float | None:
        file = bisect.bisect_right(self._starts, index) - 1
        if not self._stored or not (stored := self._stored[file]):
            return None
        return hashes.as_fraction(stored.read((index - self._starts[file]) * hashes.HASH_BYTES, hashes.HASH_BYTES))


def check_documents(config: Data, name: str) -> None:
    """Refuses to hold out a share of the data source `name`, which `config` describes, if it has no documents."""
    if not config.reads_documents:
        raise InputError(
            f"eval_fraction holds out documents, and {name} has token files that are cut into sequences. Set "
            "eval_fraction=0, and name held-out files in eval_sets."
        )


def warn_of_hashed_ids(splits: Sequence[DocumentSplit]) -> None:
    """Warns of documents that are hashed by their ids, where copies of them as text are likely."""
    without = [path for split in splits for path in split.shards_without_hashes]
    if records := prepared.tokenizers(without):
        warn(
            f"shards of {next(iter(records))} have no {hashes.SUFFIX} file, so eval_fraction holds out other documents "
            "than it does of their text. prepare_data adds those files, if you run it again with eval_fraction."
        )
    elif len({split.hashes_ids for split in splits}) > 1:
        name = next(split.name for split in splits if split.hashes_ids)
        warn(f"{name} has only token ids, so eval_fraction cannot match its documents with copies of them as text.")


def to_score(config: Data, splits: Sequence[DocumentSplit], batch: int) -> Iterator[tuple[int, int, Document]]:
    """Yields the held-out documents of all sources, each after the number of its source and its index there.

    The search ends once it can fill eval_steps of `batch` sequences, or without that key, after a bounded number of
    documents. The sources are searched at the same pace, so either is a fair sample of the whole.
    """
    warn_of_hashed_ids(splits)
    total, length = sum(len(split.corpus.documents) for split in splits), config.max_target_length
    wanted = config.eval_steps * batch * length * CHARACTERS_A_TOKEN if config.eval_steps > 0 else math.inf
    searched = max(SEARCHED_DOCUMENTS, FEWEST_FOUND / config.eval_fraction) if config.eval_steps <= 0 else math.inf
    if searched < total:
        note(
            f"eval/avg_loss scores the held-out documents among {searched:,.0f} of the {total:,}. "
            "eval_steps scores more or fewer"
        )
    searches = [zip(split.held_out(), itertools.repeat(number)) for number, split in enumerate(splits)]
    without = set(range(len(splits)))
    for (share, index, document), number in heapq.merge(*searches, key=lambda found: found[0][0]):
        yield number, index, document
        without.discard(number)
        size = len(document) * (CHARACTERS_A_TOKEN if isinstance(document, np.ndarray) else 1)
        may_be_cut = config.use_truncation or isinstance(document, StoredConversation)
        wanted -= min(size, length * CHARACTERS_A_TOKEN) if may_be_cut else size
        if wanted <= 0 or share * total >= searched:
            return
    if len(without) == len(splits):
        raise InputError(none_held_out(config, total, min(split.lowest for split in splits)))
    for number in sorted(without):
        count, name = len(splits[number].corpus.documents), splits[number].name
        warn(f"eval_fraction holds out none of the {count:,} document(s) of {name}, so eval/avg_loss leaves it out.")


def none_held_out(config: Data, documents: int, lowest: float = math.inf) -> str:
    """Returns the message for a fraction that holds out nothing. `lowest` is the lowest hash of any document."""
    enough = ""
    if lowest < 0.5:
        unit = 10.0 ** (math.floor(math.log10(lowest)) - 1)
        enough = f" to {(lowest // unit + 1) * unit:.2g} or more"
    files = (
        " With grain_file_type=text, a document is a whole file." if config.grain_file_type.lower() == "text" else ""
    )
    return (
        f"eval_fraction={config.eval_fraction:g} holds out none of the {documents:,} document(s). Raise it{enough}, "
        f"or split the text into more documents.{files}"
    )
