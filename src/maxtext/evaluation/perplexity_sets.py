"""Reads the named sets of OLMo-core's perplexity evaluation: token files, scored with one document a sequence."""

import csv
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maxtext.configs.data_settings import perplexity_files
from maxtext.configs.schema import Data
from maxtext.data.batch import Batch, assemble, without_final_target
from maxtext.data.mixing.order import OlmoCoreOrder
from maxtext.data.readers import paths
from maxtext.data.readers.files import opened
from maxtext.data.readers.token_files import TokenFiles
from maxtext.errors import InputError, note
from maxtext.storage import access

KEY = "olmo_ppl_eval_files"
MAX_TOKENS = 2**28  # A set is held in memory.


class Document(NamedTuple):
    set_name: str
    tokens: np.ndarray  # They are cut to max_target_length.


class PerplexitySets:
    """The documents of olmo_ppl_eval_files, by the name of their set."""

    def __init__(self, config: Data, size: int) -> None:
        """Reads and checks every file. `size` is the number of sequences in a batch."""
        self.config, self.size = config, size
        named = _named_files(config.olmo_ppl_eval_files)
        documents = [
            Document(name, tokens[: config.max_target_length])
            for name, path in (named if config.read_repeated_files else dict.fromkeys(named))
            for tokens in _documents(path, config)
        ]
        self.sets: dict[str, list[np.ndarray]] = {document.set_name: [] for document in documents}
        kept: Sequence[int] = range(len(documents))
        if batch := config.olmo_ppl_eval_drop_last_batch:
            order = OlmoCoreOrder(len(documents), epochs=1, seed=0, batch=batch)
            kept = sorted(order[position] for position in range(len(order)))
        for index in kept:
            self.sets[documents[index].set_name].append(documents[index].tokens)
        if empty := [name for name, sequences in self.sets.items() if not sequences]:
            raise InputError(f"olmo_ppl_eval_drop_last_batch={batch} drops all of the set {empty[0]}. Lower it.")
        if short := [name for name, sequences in self.sets.items() if max(map(len, sequences)) < 2]:
            raise InputError(f"{KEY}: the set {short[0]} has no token to predict. Check eos_token_id and its files.")

    def checksums(self, name: str) -> list[int]:
        """Returns the checksum of each document of a set."""
        return [zlib.crc32(tokens.tobytes()) for tokens in self.sets[name]]

    def batches(self, name: str) -> Iterator[Batch]:
        """Yields the batches of one set."""
        documents = self.sets[name]
        for start in range(0, len(documents), self.size):
            sequences = [[without_final_target(tokens)] for tokens in documents[start : start + self.size]]
            batch = assemble(sequences, self.size, self.config.max_target_length, self.config.packed)
            lengths = batch.padding_mask.sum(1, dtype=np.int32)  # Each is one more than the number of targets.
            yield batch._replace(share=lengths)


def _named_files(setting: str) -> Iterator[tuple[str, Path]]:
    """Yields each file of the setting with the name of its set.

    NAME=PATTERN is one set. Each match of a bare pattern is named after its file, or as in OLMo's NAME/val/part.
    """
    unnamed: dict[str, Path] = {}
    for given, pattern in perplexity_files(setting):
        for path in paths.expand(KEY, pattern):
            name = given
            if not given:
                folder = path.parent.parent if path.parent.name == "val" else path.with_suffix("")
                name = folder.name
                if unnamed.setdefault(name, folder) != folder:
                    raise InputError(f"{KEY}: two sets would be called {name}. Name them, as in web={path}.")
            yield name.strip().removesuffix("-validation"), path


def _documents(path: Path, config: Data) -> list[np.ndarray]:
    """Splits a token file into documents, at the spans of its .csv.gz sidecar or after each EOS."""
    file = TokenFiles([path], config.olmo_token_dtype, config)
    (count,) = file.counts
    if not 0 < count <= MAX_TOKENS:
        raise InputError(f"{KEY}: {path} has {count:,} tokens. A set needs from 1 to {MAX_TOKENS:,}.")
    tokens, sidecar = file.read(path, 0, count), path.with_suffix(".csv.gz")
    boundaries = config.olmo_ppl_eval_boundaries
    if boundaries == "sidecar" or (boundaries == "auto" and access.exists(sidecar)):
        documents = [tokens[start:end] for start, end in _sidecar_spans(sidecar, count)]
        covered = sum(map(len, documents))
        if covered <= count / 2:  # As when a file is read at half its width.
            raise InputError(
                f"{sidecar} covers {covered} of the {count} {file.dtype} tokens of its file. "
                "Check olmo_token_dtype, or set olmo_ppl_eval_boundaries=eos."
            )
        note(f"the documents of {path} are those of {sidecar.name}, which cover {covered} of its {count} tokens")
        return documents
    if config.eos_token_id is None:
        raise InputError(f"{KEY} needs eos_token_id, to find the documents of {path}.")
    ends = np.flatnonzero(tokens == config.eos_token_id) + 1
    if not len(ends):
        raise InputError(
            f"{KEY}: {path} read as {file.dtype} has no EOS, so no document. "
            f"Check eos_token_id={config.eos_token_id} and olmo_token_dtype."
        )
    return [tokens[start:end] for start, end in itertools.pairwise([0, *ends])]


def _sidecar_spans(path: Path, count: int) -> list[tuple[int, int]]:
    """Returns the start and the end of each document that a sidecar lists, for a file of `count` tokens."""
    spans = []
    with opened(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(file, start=1):
            if line.strip(", \t\n"):
                cells = [cell.strip() for cell in next(csv.reader([line[:200]]))[:2]]
                start, end = map(int, cells) if len(cells) == 2 and all(map(str.isdecimal, cells)) else (0, 0)
                if not start < end <= count:
                    raise InputError(
                        f"{path}, line {number}, must begin start,end within the {count} tokens of its file. "
                        "Check olmo_token_dtype, or set olmo_ppl_eval_boundaries=eos."
                    )
                spans.append((start, end))
    if not spans:
        raise InputError(f"{path} lists no document. Set olmo_ppl_eval_boundaries=eos to do without it.")
    return spans
