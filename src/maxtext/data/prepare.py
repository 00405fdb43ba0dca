"""Tokenizes documents into shards in Megatron's format. A shard is whole or absent, so a second run does the rest."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from maxtext import storage
from maxtext.configs import buckets, hub
from maxtext.data.corpus import Corpus
from maxtext.data.sources import megatron
from maxtext.data.sources.documents import Document
from maxtext.data.sources.files import fetched
from maxtext.data.tokenizers import Tokenizer
from maxtext.data.workers import Workers
from maxtext.errors import START_AGAIN, InputError, RunError, Unavailable, accessing, brief, cause, curable

SHARD_CHARACTERS = 2**28  # About, as a shard is a number of documents.
BATCH_CHARACTERS = 2**22


class Shards:
    """NAME-00000.bin and so on, in the order of the documents."""

    def __init__(self, folder: Path, name: str, corpus: Corpus, tokenizer: Tokenizer) -> None:
        self.folder, self.name, self.corpus, self.tokenizer = folder, name, corpus, tokenizer
        count, record = len(corpus.documents), folder / f"{name}.json"
        sample = [len(corpus.documents[index]) for index in range(min(count, 64))]
        source = {"documents": corpus.documents.fingerprint, "tokenizer": tokenizer.fingerprint}
        with accessing(f"prepared_data_dir={folder}"):
            present = {path.name for path in storage.children(folder)}
            if record.name not in present:
                if any(file.startswith(f"{name}-") for file in present):
                    raise InputError(f"{folder} has other files called {name}-*. Set another prepared_data_dir.")
                each = max(SHARD_CHARACTERS * len(sample) // max(sum(sample), 1), 1)
                with buckets.written_whole(record) as draft:
                    draft.write_text(json.dumps(source | {"documents_per_shard": min(each, 2**20)}, indent=1))
            recorded = hub.read_json(record)
            if other := [key for key in source if recorded.get(key) != source[key]]:
                raise InputError(
                    f"{record} was made from other {' and another '.join(other)}. Set another prepared_data_dir."
                )
            each = recorded["documents_per_shard"]
            spans = enumerate(range(start, min(start + each, count)) for start in range(0, count, each))
            self.spans = {f"{name}-{number:05}": span for number, span in spans}
            self.missing = [shard for shard in self.spans if not {f"{shard}.idx", f"{shard}.bin"} <= present]

    def write(self, processes: int, advance: Callable[[int], None]) -> int:
        """Returns the tokens that it wrote. `advance` is told of each batch of documents."""
        tokens = 0

        def documents(span: range) -> Iterator[np.ndarray]:
            nonlocal tokens
            for count, batch in workers.tokenized(self._batches(span)):
                yield from batch
                tokens += sum(map(len, batch))
                advance(count)

        with closing(Workers(self.tokenizer, processes)) as workers:
            for shard in self.missing:
                index, data = self.folder / f"{shard}.idx", self.folder / f"{shard}.bin"
                try:
                    megatron.write(index, data, documents(self.spans[shard]), self.tokenizer.size)
                except OSError as error:
                    if curable(error):
                        raise Unavailable(f"Writing {data} failed: {cause(error)}. {START_AGAIN}") from error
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
