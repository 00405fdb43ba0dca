"""Defines the batch that a step trains on, and assembles one from token ids."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(slots=True)
class MaskedTokens:
    """Token ids of which only some are predicted. The model reads all of them."""

    ids: np.ndarray
    is_target: np.ndarray  # For each id, whether predicting it adds to the loss.

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, span: slice) -> "MaskedTokens":
        return MaskedTokens(self.ids[span], self.is_target[span])


Tokens = np.ndarray | MaskedTokens  # In a plain array, every id is a target.
# The contents of one sequence. A segment of n tokens fills n - 1 positions, each token predicting the next.
Segments = Sequence[Tokens]


class Batch(NamedTuple):
    """Arrays of [sequence, token], except where stated. `padding_mask` identifies padding, and no token id does."""

    inputs: Any
    targets: Any
    padding_mask: Any  # True where the input is a token of the data.
    loss_mask: Any  # True where the target adds to the loss.
    weight: Any  # [sequence]: a factor on the sequence's losses.
    share: Any  # [sequence]: what the sequence adds to the divisor of the loss, usually its number of targets.
    positions: Any = None  # None when each sequence is one document, whose positions are 0, 1, 2, ...
    segments: Any = None  # Documents are numbered from 1, and padding is 0. None along with `positions`.
    sources: Any = None  # The number of each token's data source. None except in training on a mixture.


def without_final_target(tokens: Tokens) -> MaskedTokens:
    """Returns a segment in which all n tokens are inputs, and the last of them predicts nothing."""
    ids, is_target = np.zeros(len(tokens) + 1, np.int32), np.zeros(len(tokens) + 1, bool)
    if isinstance(tokens, MaskedTokens):
        ids[:-1], is_target[:-1] = tokens.ids, tokens.is_target
    else:
        ids[:-1], is_target[:-1] = tokens, True
    return MaskedTokens(ids, is_target)


def assemble(sequences: Sequence[Segments], size: int, length: int, packed: bool) -> Batch:
    """Builds a batch of `size` sequences. Those beyond the given ones are all padding."""
    inputs, targets, positions, segments = np.zeros((4, size, length), np.int32)
    loss_mask = np.ones((size, length), bool)
    counting = np.arange(length, dtype=np.int32)
    for index, sequence in enumerate(sequences):
        start = 0
        for number, tokens in enumerate(sequence, start=1):
            count = len(tokens) - 1
            span = index, slice(start, start + count)
            if isinstance(tokens, MaskedTokens):
                ids, loss_mask[span] = tokens.ids, tokens.is_target[1:]
            else:
                ids = tokens
            inputs[span], targets[span] = ids[:-1], ids[1:]
            segments[span] = number
            if packed:
                positions[span] = counting[:count]
            start += count
    padding_mask = segments > 0
    loss_mask &= padding_mask
    batch = Batch(inputs, targets, padding_mask, loss_mask, np.ones(size, np.float32), loss_mask.sum(1, dtype=np.int32))
    return batch._replace(positions=positions, segments=segments) if packed else batch


def with_sources(batch: Batch, sequences: Sequence[Segments], sources: Sequence[Sequence[int]]) -> Batch:
    """Adds the tokens' data sources to the batch of `sequences`. Each has a source for each segment, or one for all."""
    by_token = np.zeros(batch.inputs.shape, np.int32)
    for index, (segments, numbers) in enumerate(zip(sequences, sources, strict=True)):
        own = np.repeat(np.broadcast_to(numbers, len(segments)), [len(tokens) - 1 for tokens in segments])
        by_token[index, : len(own)] = own
    return batch._replace(sources=by_token)


def rebatched(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Yields the sequences that are not all padding, in batches of `size`. The last batch is padded."""
    parts: list[Batch] = []
    free = size
    for batch in batches:
        left = np.flatnonzero(batch.padding_mask.any(1))
        while len(left):
            taken, left = left[:free], left[free:]
            parts.append(Batch(*(None if array is None else array[taken] for array in batch)))
            free -= len(taken)
            if not free:
                yield _concatenate(parts, 0)
                parts, free = [], size
    if parts:
        yield _concatenate(parts, free)


def _concatenate(batches: Sequence[Batch], padding: int) -> Batch:
    """Joins the batches, and appends `padding` empty sequences."""

    def join(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([*arrays, np.zeros_like(arrays[0], shape=(padding, *arrays[0].shape[1:]))])

    return Batch(*(None if arrays[0] is None else join(arrays) for arrays in zip(*batches, strict=True)))
