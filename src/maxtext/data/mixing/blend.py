"""A mixture of rows. Each source is packed by itself, and each row comes from the source that is furthest behind.

That keeps shares of tokens whatever the documents' lengths, and lets the weights change between any two rows.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data import cursors
from maxtext.data.cursors import Cursor
from maxtext.data.mixing.data_source import DataSources
from maxtext.data.mixing.interleaving import Mixture, Part
from maxtext.data.streams import Item, TextStream, TokenStream
from maxtext.data.tokenization.workers import Workers

# These decide the order of rows, so they are part of the checkpoint format.
SLACK_ROWS = 2  # How far a lane may stray from the batch's schedule before it corrects that.
SAMPLED_ROWS = 64


def is_needed(config: Data, supplies: DataSources) -> bool:
    """Otherwise one stream mixes the sources item by item. Many lanes that did would meet long documents together."""
    kinds = {supply.config.reads_documents for supply in supplies}
    in_lanes = (config.document_streams or 1) > 1 and config.packing_window == "fitted"
    by_rows = (config.mixture_unit == "tokens" or in_lanes) and len(supplies) > 1 and config.reads_documents
    return by_rows or bool(config.mixture_phases) or kinds != {config.reads_documents}


class Blend:
    total_batches: int | None = None
    apart = False

    def __init__(self, config: Data, batch: int, supplies: DataSources) -> None:
        self.config, self.supplies, self.keys = config, supplies, supplies.keys
        kinds = (TextStream if supply.config.reads_documents else TokenStream for supply in supplies)
        self.streams = [kind(config, "train", batch, supplies, x) for kind, x in zip(kinds, supplies, strict=True)]
        self.lanes, self.by_tokens = self.streams[0].lanes, config.mixture_unit == "tokens"
        self.remote = any(isinstance(stream, TokenStream) and stream.remote for stream in self.streams)
        weights = np.array([supply.weights for supply in supplies]).T
        self.weights = weights / weights.sum(1, keepdims=True)  # [phase, source]
        self.identity: dict[str, Any] = {key: x for stream in self.streams for key, x in stream.identity.items()}
        self.identity[config.files_key("train")] = [
            [key, x.weights[0]] for key, x in zip(self.keys, supplies, strict=True)
        ]
        later = [[x.step, x.tokens, own] for x, own in zip(config.mixture_phases, weights[1:].tolist(), strict=True)]
        self.identity[cursors.BLEND] = [config.mixture_unit, *later]

    def rows(self, cursor: Cursor) -> Iterator[Item]:
        """Those of the first phase, if there is one lane."""
        lane = Lane(self, cursor, 0, None)
        return iter(lambda: lane.take(0, 0), None)

    @cached_property
    def fills(self) -> np.ndarray:
        """The tokens that a row of each source usually has."""
        samples = ([*itertools.islice(stream.rows({}), SAMPLED_ROWS)] for stream in self.streams)
        return np.array([np.mean([sum(x.size for x in item.pieces) for item in rows] or [1]) for rows in samples])

    @cached_property
    def schedules(self) -> list[Mixture]:
        """For each phase, the source of each row of the run, such that usual rows give the weights."""
        rows = np.ceil(1e12 * self.weights / self.fills).astype(int).tolist()
        return [Mixture([Part("", weight, 1) for weight in own], {}) for own in rows]


class Lane:
    """Alone, a lane takes what it lacks most. Many that did so would stray together, so they follow one schedule."""

    def __init__(self, blend: Blend, cursor: Cursor, number: int, workers: Workers | None) -> None:
        self.blend, self.number = blend, number
        self.lenders: Sequence[Lane] = ()  # All lanes, where one host reads them all.
        self.cursor = {key: value for key, value in cursor.items() if key.startswith(cursors.OF_SOURCES)}
        self.cursor |= {key: cursor[key] for key in ("phase", "credit") if key in cursor}
        self.phase, self.credit = cursor.get("phase"), np.array(cursor.get("credit", ()))
        self.rows = [
            stream.rows(cursors.of_source(cursor, key), number, workers)
            for key, stream in zip(blend.keys, blend.streams, strict=True)
        ]

    def take(self, phase: int, position: int) -> Item | None:
        """For this position among all rows of the run. None: the source whose turn it is has run out."""
        blend, weights, length = self.blend, self.blend.weights[phase], self.blend.config.max_target_length
        if phase != self.phase:
            start = np.random.RandomState(self.number).rand(len(weights)) * (blend.lanes > 1 and not blend.by_tokens)
            self.phase, self.credit = phase, start
        credit, scheduled = np.where(weights > 0, self.credit, -np.inf), blend.by_tokens and blend.lanes > 1
        source = due = int((credit + weights * (length if blend.by_tokens else 1e-9)).argmax())
        if scheduled:
            due, most = blend.schedules[phase][position][0], int(credit.argmax())
            source = most if credit[most] - credit[due] > SLACK_ROWS * length else due
        if (item := self._next(source)) is None and (item := self._borrowed(source, position)) is None:
            return None
        taken = sum(piece.size if blend.by_tokens else piece.size / piece.total for piece in item.pieces)
        earned = blend.fills[due] if scheduled else 0
        self.credit = self.credit + weights * (taken - earned)
        self.credit[due] += earned
        self.credit[source] -= taken
        self.cursor = self.cursor | {"phase": phase, "credit": self.credit.tolist()}
        return item._replace(epoch=0, cursor=self.cursor)

    def _next(self, source: int) -> Item | None:
        if item := next(self.rows[source], None):
            self.cursor = self.cursor | {cursors.SOURCE + self.blend.keys[source]: item.cursor}
        return item

    def _borrowed(self, source: int, position: int) -> Item | None:
        """Lanes have equal numbers of a source's documents, but not of its tokens."""
        first = position % max(len(self.lenders), 1)
        return next(filter(None, (lane._next(source) for lane in [*self.lenders[first:], *self.lenders[:first]])), None)
