"""Reads the named sets of eval_sets: documents, tokenized once, in which every token is predicted once."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data.readers import paths
from maxtext.data.readers.corpus import open_corpus
from maxtext.data.readers.files import COMPRESSIONS, fetched
from maxtext.data.readers.token_files import TokenFiles
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError, note, warn
from maxtext.evaluation import requests
from maxtext.evaluation.requests import Request

MAX_TOKENS = 2**28  # A set is held in memory.
TOKENIZED_TOGETHER = 2**10  # Documents.
# The format that the end of a file's name says. Any other file has that of the training data.
FORMATS = {
    r"jsonl?": "jsonl",
    r"txt": "text",
    r"parquet": "parquet",
    r"tfrecords?": "tfrecord",
    r"array_?record": "arrayrecord",
    r"idx": "mmap",
    r"npy": "tokens",
}


class EvalSet:
    """One of eval_sets, as the requests that predict its documents."""

    def __init__(self, config: Data, name: str, patterns: str, tokenizer: Tokenizer | None) -> None:
        self.name, self.where, self.tokenizer = name, f"eval_sets: {name}={patterns}", tokenizer
        self.requests: list[Request] = []
        self.eos_requests: list[int] = []  # The requests whose last token is an added EOS.
        self.bytes = self.tokens = 0
        self.eos = tokenizer.eos if tokenizer else config.eos_token_id
        self.bos = tokenizer.bos if tokenizer else config.bos_token_id
        for ids, size in self._documents(_as_held_out(config, self.where, patterns), patterns):
            self._add(ids, size, config.max_target_length)
        if not self.requests:
            raise InputError(f"{self.where} has no token to predict. Give files with documents in them.")
        if not tokenizer:
            note(f"the set {name} has ids, and no tokenizer says their bytes, so it gets no bits_per_byte")

    def metrics(self, totals: np.ndarray, lasts: np.ndarray) -> dict[str, float]:
        """Returns the set's metrics, given the log-likelihood of each request and of its last token."""
        text_likelihood = totals.sum() - lasts[self.eos_requests].sum()
        metrics = {"loss": -totals.sum() / self.tokens}
        if self.bytes:
            metrics["bits_per_byte"] = -text_likelihood / math.log(2) / self.bytes
        return metrics

    def _add(self, ids: np.ndarray, size: int, length: int) -> None:
        """Adds the requests of a document of `size` bytes, whose first id is only read.

        Its EOS must not move the windows of the text, so a long document's EOS gets a request of its own.
        """
        has_eos = len(ids) > 1 and ids[-1] == self.eos
        text = ids[:-1] if has_eos else ids
        if len(text) < 2:
            return
        self.requests += requests.rolling(ids if len(ids) <= length + 1 else text, length)
        if has_eos and len(ids) > length + 1:
            self.requests.append(Request(text[-length:], ids[-1:]))
        if has_eos:
            self.eos_requests.append(len(self.requests) - 1)
        self.bytes, self.tokens = self.bytes + size, self.tokens + len(ids) - 1
        self._check_size(self.tokens)

    def _check_size(self, tokens: int) -> None:
        if tokens > MAX_TOKENS:
            raise InputError(f"{self.where} has over {MAX_TOKENS:,} tokens, the limit. Give a part of it.")

    def _documents(self, config: Data, patterns: str) -> Iterator[tuple[np.ndarray, int]]:
        """Yields each document's ids, with the number of bytes in its text."""
        if not config.reads_documents:
            yield from map(self._from_ids, self._token_file_documents(config, patterns))
            return
        corpus, tokenizer = open_corpus(config, "eval", patterns, key="eval_sets"), self.tokenizer
        documents: Any = filter(len, fetched(corpus.documents.__getitem__, range(len(corpus.documents)), corpus.remote))
        if not config.tokenizes("eval"):
            yield from map(self._from_ids, documents)
            return
        if not tokenizer:
            raise InputError(f"{self.where} is text, and needs a tokenizer. Set tokenizer_type and tokenizer_path.")
        while chunk := list(itertools.islice(documents, TOKENIZED_TOGETHER)):
            for text, ids in zip(chunk, tokenizer.vocabulary.encode(chunk), strict=True):
                document = np.concatenate(
                    [[tokenizer.opening], np.asarray(ids, np.int32), tokenizer.suffix], dtype="<i4"
                )
                yield document, len(text.encode())

    def _from_ids(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        """Returns a pre-tokenized document with an opening id, and the number of bytes in its text.

        With neither BOS nor EOS known, the document's own first id opens it, and is not predicted.
        """
        opening = self.tokenizer.opening if self.tokenizer else self.eos
        if ids[0] != self.bos and opening is not None:
            ids = np.concatenate([[opening], ids], dtype="<i4")
        if not self.tokenizer:
            return ids, 0
        vocabulary = self.tokenizer.vocabulary
        text_ids = (ids[1:-1] if ids[-1] == self.eos else ids[1:]).tolist()
        text = vocabulary.decode(text_ids)
        if not self.requests and list(vocabulary.encode([text])[0]) != text_ids:
            warn(
                f"the ids of the set {self.name} do not decode to a text with those ids, so its bytes may be miscounted"
            )
        return ids, len(text.encode())

    def _token_file_documents(self, config: Data, patterns: str) -> Iterator[np.ndarray]:
        files = TokenFiles(paths.expand("eval_sets", patterns), config.olmo_token_dtype, config)
        self._check_size(sum(files.counts))
        for path, count in zip(files.paths, files.counts, strict=True):
            ids = files.read(path, 0, count)
            yield from filter(len, np.split(ids, np.flatnonzero(ids == self.eos) + 1))


def _as_held_out(config: Data, where: str, patterns: str) -> Data:
    """Returns the config with which these files would be read as held-out data."""
    shard, compression = r"-[\d*?\[\]-]+(of-[\d*?]+)?|\*", "|".join(map(re.escape, COMPRESSIONS))
    ending = f"({shard})?({compression})?"
    found = {
        next((kind for name, kind in FORMATS.items() if re.search(rf"\.{name}{ending}$", pattern.lower())), None)
        for pattern in patterns.split(",")
    }
    if len(found) > 1:
        raise InputError(f"{where} has files of several formats. Give each format a name of its own.")
    kind = found.pop()
    if kind is None and config.dataset_type not in ("grain", "olmo_grain"):
        raise InputError(
            f"{where}: its name does not say its format, as .jsonl or .parquet would. "
            "Set dataset_type=grain and grain_file_type, or dataset_type=olmo_grain for token files."
        )
    changes: dict[str, Any] = {"use_sft": False}
    if kind == "tokens":
        changes["dataset_type"] = "olmo_grain"
    elif kind:
        changes |= {"dataset_type": "grain", "grain_file_type": kind}
    if kind == "text":  # It cannot hold ids, whatever the run's other held-out data has.
        changes["tokenize_eval_data"] = True
    return config.updated(changes)
