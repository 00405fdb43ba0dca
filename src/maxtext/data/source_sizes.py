"""Estimates from a sample how many tokens and sequences a data source has, and what its long conversations lose."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data.mixing.data_source import DataSource, DataSources, HeldOut
from maxtext.data.packing.windows import LONG_SEQUENCE, MOST_SEQUENCES, Window
from maxtext.errors import InputError

MOST_SAMPLED, FEWEST_SAMPLED = 2**14, 32  # The documents sampled from each source.
SAMPLED_CHARACTERS = 2**20  # The size of the sample that is taken before a run starts.


class Cuts(NamedTuple):
    """Counts what one epoch of a source loses because conversations are longer than a sequence."""

    shortened: int = 0
    skipped: int = 0
    lost: float = 0.0  # The mean over its documents of the share of their answers that is lost.
    sampled: bool = False


class Size(NamedTuple):
    """The size of one epoch of a data source."""

    tokens: float
    sequences: float
    error: float | None  # The standard error of `tokens`, as a fraction. None: all was counted.
    lengths: Any = (0,)  # The positions that each sampled document fills.
    cuts: Cuts = Cuts()
    held_out: int = 0  # The number of documents that eval_fraction holds out.


def estimate(sources: DataSources, characters: int = SAMPLED_CHARACTERS) -> list[Size]:
    """Estimates the size of each source, from a sample of about `characters` characters in all."""
    return [_size(source, sources, characters // len(sources)) for source in sources]


def _size(source: DataSource, sources: DataSources, characters: int) -> Size:
    length = source.config.max_target_length
    if not source.config.reads_documents:
        return Size(source.per_epoch * length, source.per_epoch, None)
    sample = {}
    for index, document in source.sample(MOST_SAMPLED, 8 * characters):
        sample[index] = document
        characters -= len(document)
        if characters <= 0 and len(sample) >= FEWEST_SAMPLED:
            break
    indices = [index for index, document in sample.items() if len(document)]
    documents = [sample[index] for index in indices]
    tokenized = sources.tokenizer.documents(documents) if sources.tokenizer else documents
    fitted = [source.training_tokens(sample[x], ids, 0, x) for x, ids in zip(indices, tokenized, strict=True)]
    lengths = np.array([len(ids) - 1 for ids, _ in fitted] + [0] * (len(sample) - len(documents)), int)
    size = _size_from_sample(source, lengths.clip(0, length if source.config.use_truncation else None))
    held_out = sum(isinstance(document, HeldOut) for document in sample.values())
    size = size._replace(held_out=round(held_out * len(source) / max(len(sample), 1)))
    if not (kept := [share for _, share in fitted if share is not None]):
        return size
    scale, skipped = len(source) / len(sample), kept.count(0)
    lost = (len(kept) - sum(kept)) / len(documents)
    return size._replace(cuts=Cuts(round((len(kept) - skipped) * scale), round(skipped * scale), lost, scale > 1))


def _size_from_sample(source: DataSource, lengths: np.ndarray) -> Size:
    """Scales the `lengths` of sampled documents up to the whole source."""
    if not lengths.any():
        return Size(1, 1, math.inf)
    if len(lengths) == len(source):
        return Size(lengths.sum(), count_sequences(source.config, lengths, whole=True), None, lengths)
    total, error = lengths.mean() * len(source), lengths.std() / lengths.mean() / math.sqrt(len(lengths))
    stored = [getattr(file, "tokens", 0) for file in getattr(source.items, "sources", [None])]
    known = all(stored) and not (source.config.use_truncation or source.transforms or source.document_split)
    if known:  # Megatron's files state their number of tokens.
        total = sum(stored) - len(source)
    sequences = total / lengths.sum() * count_sequences(source.config, lengths, whole=False)
    return Size(total, sequences, None if known else float(error * math.sqrt(1 - len(lengths) / len(source))), lengths)


def count_sequences(config: Data, lengths: Iterable[int], whole: bool) -> float:
    """Returns the number of sequences that documents of these lengths fill.

    Unless they are the `whole` source, they are packed repeatedly until they fill a typical window.
    """
    window, rounds, lengths = Window(config), 0, list(lengths)
    while True:
        for length in lengths:
            window.add(0, 0, 0, range(length + 1), False)
        rounds += 1
        if whole or len(window.fit.sequences) >= 4 * MOST_SEQUENCES or window.documents >= MOST_SAMPLED:
            break
    sequences = len(window.sequences(window.length >= LONG_SEQUENCE, None))
    return (sequences if whole else max(sequences - 0.5, window.fit.tokens / window.length)) / rounds


def mostly_lost(sources: DataSources, found: list[Size]) -> str:
    """Returns why not to start, if most of a source's answers do not fit in a sequence with their questions."""
    for source, cuts in zip(sources, (size.cuts for size in found), strict=True):
        if cuts.lost > 0.5 and any(source.weights):
            about = "about " if cuts.sampled else ""
            return (
                f"max_target_length={source.config.max_target_length} loses {about}{cuts.lost:.0%} "
                f"of {source.name}. Of its {len(source):,} records, {cuts.skipped:,} are conversations whose first "
                f"answer does not fit, and {cuts.shortened:,} lose their last turns. Raise max_target_length, "
                "or set use_truncation=true to cut them in the middle of a turn."
            )
    return ""


def check_conversations(sources: DataSources | None) -> None:
    """Refuses a source if a sample shows that most of its answers do not fit in a sequence."""
    chats = sources and any(source.keeps_whole_turns for source in sources)
    if sources and chats and (problem := mostly_lost(sources, estimate(sources))):
        raise InputError(problem)
