"""Tokenizes documents into shards in Megatron's format. A shard is whole or absent, so a second run does the rest."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from maxtext.data.readers import hashes, megatron
from maxtext.data.readers.corpus import Corpus
from maxtext.data.readers.documents import Document
from maxtext.data.readers.files import fetched
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.data.tokenization.workers import Workers
from maxtext.errors import START_AGAIN, InputError, RunError, Unavailable, accessing, brief, cause, is_retryable, note
from maxtext.storage import access, buckets

SHARD_CHARACTERS = 2**28  # About, as a shard is a number of documents.
BATCH_CHARACTERS = 2**22
RECORD_KEYS, RECORD_BYTES = {"documents", "tokenizer", "documents_per_shard"}, 2**20


class Shards:
    """The files NAME-00000.bin and so on, which hold a corpus's ids in the order of its documents."""

    def __init__(self, folder: Path, name: str, corpus: Corpus, tokenizer: Tokenizer) -> None:
        self.folder, self.name, self.corpus, self.tokenizer = folder, name, corpus, tokenizer
        count, self.record = len(corpus.documents), folder / f"{name}.json"
        sample = [len(corpus.documents[index]) for index in range(min(count, 64))]
        source = {"documents": corpus.documents.fingerprint, "tokenizer": tokenizer.fingerprint}
        each = min(max(SHARD_CHARACTERS * len(sample) // max(sum(sample), 1), 1), 2**20)
        self.description: dict[str, Any] = source | {"documents_per_shard": each}
        with accessing(f"prepared_data_dir={folder}"):
            present = {path.name for path in access.children(folder)}
            if self.record.name not in present:
                if any(file.startswith(f"{name}-") for file in present):
                    raise InputError(f"{folder} has other files called {name}-*. Set another prepared_data_dir.")
            elif not (recorded := self._recorded()):
                raise InputError(f"{self.record} is not a file that prepare_data wrote. Set another prepared_data_dir.")
            elif any(file.startswith(f"{name}-") and file.endswith(".idx") for file in present):
                if other := [key for key in source if recorded[key] != source[key]]:
                    raise InputError(
                        f"{self.record} was made from other {' and another '.join(other)}. Set another "
                        f"prepared_data_dir, or remove that file and {name}-*."
                    )
                self.description, each = recorded, recorded["documents_per_shard"]
            spans = enumerate(range(start, min(start + each, count)) for start in range(0, count, each))
            self.spans = {f"{name}-{number:05}": span for number, span in spans}
            self.missing = [shard for shard in self.spans if not {f"{shard}.idx", f"{shard}.bin"} <= present]

    def claim(self) -> None:
        """Records what the shards will be made from. Until one is whole, a later job may replace that record."""
        if self._recorded() != self.description:
            _write(self.record, json.dumps(self.description, indent=1).encode())

    def write(self, processes: int, advance: Callable[[int], None]) -> int:
        """Writes the missing shards, and returns their number of tokens. `advance` gets each batch's size."""
        self.claim()
        try:
            return self._write_missing(processes, advance)
        except BaseException:
            with suppress(Exception):
                begun = any(path.name.startswith(f"{self.name}-") for path in access.children(self.folder))
                if not begun and self._recorded() == self.description:
                    self.record.unlink()
            raise

    def write_hashes(self) -> None:
        """Stores the hash of each document's text beside its shard, so that eval_fraction splits both forms alike."""
        for shard, span in self.spans.items():
            if shard in self.missing or not access.is_file(self.folder / f"{shard}{hashes.SUFFIX}"):
                texts = fetched(self.corpus.documents.__getitem__, span, self.corpus.remote)
                hashes.write(self.folder / f"{shard}.bin", filter(len, texts))

    def _recorded(self) -> dict[str, Any]:
        """Returns the record of what the folder's shards are made from, or an empty dict if we wrote none."""
        if access.is_file(self.record):
            with suppress(ValueError, RecursionError):
                found = json.loads(buckets.head(self.record, RECORD_BYTES))
                return found if isinstance(found, dict) and found.keys() >= RECORD_KEYS else {}
        return {}

    def _write_missing(self, processes: int, advance: Callable[[int], None]) -> int:
        tokens = 0

        def documents(span: range) -> Iterator[np.ndarray]:
            nonlocal tokens
            for count, batch in workers.tokenized(self._batches(span)):
                yield from batch
                tokens += sum(map(len, batch))
                advance(count)
            if self._recorded() != self.description:
                raise RunError(f"Another job is preparing other data in {self.folder}. Set another prepared_data_dir.")

        with closing(Workers(self.tokenizer, processes)) as workers:
            for shard in self.missing:
                index, data = self.folder / f"{shard}.idx", self.folder / f"{shard}.bin"
                try:
                    megatron.write(index, data, documents(self.spans[shard]), self.tokenizer.size)
                except OSError as error:
                    if is_retryable(error):
                        raise Unavailable(f"Writing {data} failed: {cause(error)}", START_AGAIN) from error
                    raise RunError(f"Writing {data} failed: {brief(error)}. Run again to continue.") from error
        return tokens

    def _batches(self, span: range) -> Iterator[tuple[int, list[Document]]]:
        texts = fetched(self.corpus.documents.__getitem__, span, self.corpus.remote)
        for first in texts:
            batch, characters = [first], len(first)
            for text in itertools.islice(texts, 2**14) if characters < BATCH_CHARACTERS else ():
                batch.append(text)
                if (characters := characters + len(text)) >= BATCH_CHARACTERS:
                    break
            yield len(batch), list(filter(len, batch))


def write_mixture(folder: Path, mixture: dict[str, Any]) -> Path:
    """Writes mixture.json. If one is there that we did not write, or that was edited since, it takes another name."""
    content = json.dumps(mixture, indent=1).encode()
    path, last = folder / "mixture.json", folder / ".mixture.sha256"
    found = access.read(path)
    if found in (None, content) or access.read(last) == _digest(found or b"").encode():
        _write(path, content)
        _write(last, _digest(content).encode())
        return path
    others = (folder / f"mixture-{number}.json" for number in itertools.count(2))
    other = next(each for each in others if access.read(each) in (None, content))
    _write(other, content)
    note(f"{path} is left as it is. The mixture of the prepared files is {other}")
    return other


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _write(path: Path, content: bytes) -> None:
    with accessing(path), buckets.atomic_write(path) as temporary:
        temporary.write_bytes(content)
