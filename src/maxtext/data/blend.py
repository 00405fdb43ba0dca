"""A mixture of rows. Each source is packed by itself, and each row comes from the source that is furthest behind.

That keeps shares of tokens whatever the documents' lengths, and lets the weights change between any two rows.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data import cursors
from maxtext.data.cursors import Cursor
from maxtext.data.mixing import Mixture, Part
from maxtext.data.streams import Item, TextStream, TokenStream
from maxtext.data.supply import Supplies
from maxtext.data.workers import Workers

# These decide the order of rows, so they are part of the checkpoint format.
SLACK_ROWS = 2  # How far a lane may stray from the batch's schedule before it corrects that.
SAMPLED_ROWS = 64
DRIFT = 508  # Every 509th entry of a schedule is left out, so that a lane does not meet the same part at every step.


def is_needed(config: Data, supplies: Supplies) -> bool:
    """Otherwise one stream mixes the sources item by item."""
    kinds = {supply.config.reads_documents for supply in supplies}
    by_tokens = config.mixture_unit == "tokens" and len(supplies) > 1 and config.reads_documents
    return by_tokens or bool(config.mixture_phases) or kinds != {config.reads_documents}


class Blend:
    total_batches: int | None = None
    apart = False

    def __init__(self, config: Data, batch: int, supplies: Supplies) -> None:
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
        self.cursor = {key: value for key, value in cursor.items() if key.startswith(cursors.OF_SOURCES)}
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
            due, most = blend.schedules[phase][position + position // DRIFT][0], int(credit.argmax())
            source = most if credit[most] - credit[due] > SLACK_ROWS * length else due
        if (item := next(self.rows[source], None)) is None:
            return None
        taken = sum(piece.size if blend.by_tokens else piece.size / piece.total for piece in item.pieces)
        earned = blend.fills[due] if scheduled else 0
        self.credit = self.credit + weights * (taken - earned)
        self.credit[due] += earned
        self.credit[source] -= taken
        own = {cursors.SOURCE + blend.keys[source]: item.cursor, "phase": phase, "credit": self.credit.tolist()}
        self.cursor = self.cursor | own
        return item._replace(epoch=0, cursor=self.cursor)
