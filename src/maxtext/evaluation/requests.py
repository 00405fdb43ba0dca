"""Continuations whose likelihood is asked for, and how they are packed into rows of one shape."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxtext.data.packing.sequences import FirstFit
from maxtext.data.tokenization.tokenizers import Tokenizer

SHORTEST_ROW, FULL_ENOUGH = 256, 0.93


class Request(NamedTuple):
    context: np.ndarray  # One id or more.
    continuation: np.ndarray

    @property
    def size(self) -> int:
        """The positions that it fills."""
        return len(self.context) + len(self.continuation) - 1


def of_context(tokenizer: Tokenizer, ids: Any) -> np.ndarray:
    """With BOS only if the tokenizer's template adds one, or if it is empty."""
    opened = tokenizer.template_opens or not len(ids)
    return np.array([tokenizer.opening, *ids] if opened else ids, np.int32)


def of_pairs(tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]]) -> list[Request]:
    """As in lm-evaluation-harness, a continuation is what the tokens of both texts have beyond those of the context."""
    contexts = [*dict.fromkeys(context.rstrip() for context, _ in pairs)]
    alone = dict(zip(contexts, tokenizer.vocabulary.encode(contexts), strict=True))
    opened = {context: of_context(tokenizer, ids) for context, ids in alone.items()}
    wholes = tokenizer.vocabulary.encode(["".join(pair) for pair in pairs])
    return [
        Request(opened[context], np.array(both[len(alone[context]) :], np.int32))
        for context, both in zip((context.rstrip() for context, _ in pairs), wholes, strict=True)
    ]


def rolling(ids: np.ndarray, length: int) -> Iterator[Request]:
    """All ids but the first, once each. As in lm-evaluation-harness, the last window is filled up with context."""
    for start in range(1, len(ids), length):
        end = min(start + length, len(ids))
        yield Request(ids[max(end - length - 1, 0) : start], ids[start:end])


class Rows(NamedTuple):
    inputs: Any  # [row, token]
    positions: Any
    segments: Any  # From 1. Padding is 0.
    branches: Any  # Within a segment: 0 for the context that its requests share, and then one for each.
    places: Any  # [row, scored]: the tokens whose predictions count,
    targets: Any  # and what they predict.


class Packed:
    def __init__(self, requests: Sequence[Request], lengths: Sequence[int], shared: bool, max_segments: int) -> None:
        """Rows get the first of `lengths` that they fill well. If `shared`, neighbours hold a context once."""
        self.requests, self.shared = requests, shared
        groups, fits = sorted(self._groups(lengths[-1]), key=lambda group: -self._size(group)), []
        for length in (length for length in lengths if length >= self._size(groups[0])):
            fits.append(fit := FirstFit[range](length, max_segments))
            for group in groups:
                fit.add(group, self._size(group))
            if fit.tokens >= FULL_ENOUGH * length * len(fit.rows):
                break
        fit = min(fits, key=lambda fit: fit.length * len(fit.rows))
        self.rows, self.length = fit.rows, fit.length
        most = max(sum(len(requests[n].continuation) for group in row for n in group) for row in self.rows)
        self.scored = min(most + -most % max(self.length // 8, 1), self.length)

    def batch(self, start: int, count: int) -> tuple[Rows, np.ndarray]:
        """Also the number of the request of each scored place, or -1."""
        rows = Rows(*np.zeros((4, count, self.length), np.int32), *np.zeros((2, count, self.scored), np.int32))
        owners = np.full((count, self.scored), -1)
        for row, groups in enumerate(self.rows[start : start + count]):
            end = scored = 0
            for segment, group in enumerate(groups, start=1):
                context = self.requests[group[0]].context
                trunk = len(context) - 1
                own = row, slice(end, end := end + trunk)
                rows.inputs[own], rows.positions[own], rows.segments[own] = context[:-1], np.arange(trunk), segment
                for branch, number in enumerate(group, start=1):
                    ids = self.requests[number].continuation
                    own, counted = (row, slice(end, end + len(ids))), (row, slice(scored, scored := scored + len(ids)))
                    rows.inputs[own] = np.concatenate([context[-1:], ids[:-1]])
                    rows.positions[own] = trunk + np.arange(len(ids))
                    rows.segments[own], rows.branches[own] = segment, branch
                    rows.places[counted], rows.targets[counted] = np.arange(end, end := end + len(ids)), ids
                    owners[counted] = number
        return rows, owners

    def _groups(self, length: int) -> Iterator[range]:
        start = 0
        for number, request in itertools.islice(enumerate(self.requests), 1, None):
            same = self.shared and np.array_equal(request.context, self.requests[start].context)
            if not same or self._size(range(start, number + 1)) > length:
                yield range(start, start := number)
        yield range(start, len(self.requests))

    def _size(self, group: range) -> int:
        return len(self.requests[group[0]].context) - 1 + sum(len(self.requests[n].continuation) for n in group)
