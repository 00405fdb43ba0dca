"""Requests for the likelihood of a continuation, and how they are packed into sequences of one length."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxtext.data.packing.sequences import FirstFit
from maxtext.data.tokenization.tokenizers import Tokenizer

SHORTEST_SEQUENCE = 256
FULL_ENOUGH = 0.93  # Once packing fills this share of the positions, no longer length is tried.


class Request(NamedTuple):
    """Asks for the likelihood of a continuation after a context. Both are token ids."""

    context: np.ndarray  # It has one id or more.
    continuation: np.ndarray

    @property
    def size(self) -> int:
        """The number of positions that the request fills."""
        return len(self.context) + len(self.continuation) - 1


def context_ids(tokenizer: Tokenizer, ids: Any) -> np.ndarray:
    """Returns a context's ids, after a BOS if the tokenizer's template adds one or the context is empty."""
    needs_bos = tokenizer.template_opens or not len(ids)
    return np.array([tokenizer.opening, *ids] if needs_bos else ids, np.int32)


def from_pairs(tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]]) -> list[Request]:
    """Returns a request for each pair of a context and a continuation.

    As in lm-evaluation-harness, the continuation's tokens are those that the joined texts have beyond the context's.
    """
    contexts = [context.rstrip() for context, _ in pairs]
    distinct = list(dict.fromkeys(contexts))
    encoded = dict(zip(distinct, tokenizer.vocabulary.encode(distinct), strict=True))
    with_bos = {context: context_ids(tokenizer, ids) for context, ids in encoded.items()}
    joined = tokenizer.vocabulary.encode(["".join(pair) for pair in pairs])
    return [
        Request(with_bos[context], np.array(ids[len(encoded[context]) :], np.int32))
        for context, ids in zip(contexts, joined, strict=True)
    ]


def rolling(ids: np.ndarray, length: int) -> Iterator[Request]:
    """Yields windows that predict every id but the first once.

    As in lm-evaluation-harness, the last window is filled up with context.
    """
    for start in range(1, len(ids), length):
        end = min(start + length, len(ids))
        yield Request(ids[max(end - length - 1, 0) : start], ids[start:end])


class RequestBatch(NamedTuple):
    """Packed requests, as the arrays that the model takes."""

    inputs: Any  # [sequence, token]
    positions: Any
    segments: Any  # They count from 1. Padding is 0.
    branches: Any  # Within a segment, the shared context is 0 and its continuations count from 1.
    scored_positions: Any  # [sequence, scored]: the indices of the tokens whose predictions count.
    targets: Any  # [sequence, scored]: the ids that those tokens predict.


class PackedRequests:
    """Assigns requests to sequences. Each sequence is a list of groups, and a group's requests have one context."""

    def __init__(self, requests: Sequence[Request], lengths: Sequence[int], shared: bool, max_segments: int) -> None:
        """Uses the first of `lengths` that packs well. If `shared`, neighbours with one context hold it only once."""
        self.requests, self.shared = requests, shared
        groups = sorted(self._groups(lengths[-1]), key=lambda group: -self._size(group))
        packings = []
        for length in lengths:
            if length < self._size(groups[0]):
                continue
            packing = FirstFit[range](length, max_segments)
            for group in groups:
                packing.add(group, self._size(group))
            packings.append(packing)
            if packing.tokens >= FULL_ENOUGH * length * len(packing.sequences):
                break
        best = min(packings, key=lambda packing: packing.length * len(packing.sequences))
        self.sequences, self.length = best.sequences, best.length
        most_scored = max(sum(map(self._continuation_size, sequence)) for sequence in self.sequences)
        self.scored_length = min(most_scored + -most_scored % max(self.length // 8, 1), self.length)

    def batch(self, start: int, count: int) -> tuple[RequestBatch, np.ndarray]:
        """Returns `count` sequences from `start` on, and the request's index at each scored position, or else -1."""
        by_token = np.zeros((4, count, self.length), np.int32)
        batch = RequestBatch(*by_token, *np.zeros((2, count, self.scored_length), np.int32))
        request_ids = np.full((count, self.scored_length), -1)
        for sequence, groups in enumerate(self.sequences[start : start + count]):
            filled = scored = 0
            for segment, group in enumerate(groups, start=1):
                context = self.requests[group[0]].context
                prefix = len(context) - 1  # Each branch begins with the context's last token.
                span = sequence, slice(filled, filled + prefix)
                batch.inputs[span] = context[:-1]
                batch.positions[span] = np.arange(prefix)
                batch.segments[span] = segment
                filled += prefix
                for branch, index in enumerate(group, start=1):
                    ids = self.requests[index].continuation
                    span = sequence, slice(filled, filled + len(ids))
                    batch.inputs[span] = np.concatenate([context[-1:], ids[:-1]])
                    batch.positions[span] = prefix + np.arange(len(ids))
                    batch.segments[span] = segment
                    batch.branches[span] = branch
                    scored_span = sequence, slice(scored, scored + len(ids))
                    batch.scored_positions[scored_span] = filled + np.arange(len(ids))
                    batch.targets[scored_span] = ids
                    request_ids[scored_span] = index
                    filled += len(ids)
                    scored += len(ids)
        return batch, request_ids

    def _groups(self, length: int) -> Iterator[range]:
        """Yields each run of neighbouring requests that share a context and fit in `length` together."""
        start = 0
        for index in range(1, len(self.requests)):
            same = self.shared and np.array_equal(self.requests[index].context, self.requests[start].context)
            if not same or self._size(range(start, index + 1)) > length:
                yield range(start, index)
                start = index
        yield range(start, len(self.requests))

    def _size(self, group: range) -> int:
        return len(self.requests[group[0]].context) - 1 + self._continuation_size(group)

    def _continuation_size(self, group: range) -> int:
        return sum(len(self.requests[index].continuation) for index in group)
