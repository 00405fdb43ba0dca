"""A window: the documents that are packed together, and whose rows are then shuffled."""

import base64
import heapq
import zlib
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data.packing.sequences import FirstFit

# These decide the rows of packing_window=fitted, so they are part of the checkpoint format.
FULL = 0.99  # A window that has reached its size ends once its rows are this full,
MOST_ROWS = 64  # or else with from this many rows to twice as many.
# Where rows of this length or more are still less full than this, their gaps get parts of other documents.
LONG_ROW, CUT_BELOW, SHORTEST_CUT = 2**13, 0.982, 2**7
# Of a document that was read in part: its number of tokens, then the start and the end of each unread range.
Unread = Sequence[int]


class Piece(NamedTuple):
    """Consecutive positions of a document, or a row of a token file."""

    source: int
    item: int  # Its index in that source.
    start: int
    size: int
    total: int  # The positions of the whole item.
    tokens: Any = None  # Those of the whole document.
    whole: bool = False  # Whether to spare it any cut that its length does not force.

    @property
    def ids(self) -> np.ndarray:
        return self.tokens[self.start : self.start + self.size + 1]


class Overlong(NamedTuple):
    """A conversation that did not fit in a row."""

    source: int
    item: int
    skipped: bool  # Otherwise its first turns were kept.


def overlong_by_row(rows: Sequence[Sequence[Piece]], overlong: Sequence[Overlong]) -> list[list[Overlong]]:
    """Returns those that each row accounts for: the shortened ones in it, and an even part of the skipped ones."""
    shortened = {(each.source, each.item): each for each in overlong if not each.skipped}
    found = [[shortened[piece[:2]] for piece in row if piece[:2] in shortened] if shortened else [] for row in rows]
    skipped = [each for each in overlong if each.skipped] if rows else []
    for number, each in enumerate(skipped):
        found[number * len(rows) // len(skipped)].append(each)
    return found


def spelled(lengths: Sequence[int]) -> str:
    """For a cursor."""
    return base64.b85encode(zlib.compress(np.array(lengths, "<i4").view(np.uint8).reshape(-1, 4).T.tobytes())).decode()


def lengths_in(text: str) -> list[int]:
    planes = np.frombuffer(zlib.decompress(base64.b85decode(text)), np.uint8).reshape(4, -1)
    return planes.T.copy().view("<i4").ravel().tolist()


def unread_after(rows: Sequence[Sequence[Piece]], done: int) -> dict[int, Unread | None]:
    """Returns by item what is left of the documents once `done` rows are read. None: no row so far had a part of it."""
    begun = {piece.item for row in rows[:done] for piece in row}
    left: dict[int, list[int]] = {}
    for piece in sorted((piece for row in rows[done:] for piece in row), key=lambda piece: (piece.item, piece.start)):
        numbers = left.setdefault(piece.item, [len(piece.tokens)])
        if len(numbers) > 1 and numbers[-1] == piece.start:
            numbers[-1] += piece.size
        else:
            numbers += [piece.start, piece.start + piece.size]
    return {item: numbers if item in begun else None for item, numbers in left.items()}


class Window:
    def __init__(self, config: Data) -> None:
        self.config, self.length = config, config.max_target_length
        self.fit: FirstFit[Piece] = FirstFit(self.length, config.max_segments_per_seq if config.packing else 1)
        self.documents = self.characters = 0
        self.lengths: list[int] = []  # In tokens, of each document.
        self.unread: dict[str, Unread] = {}  # By the number of the document in this window.
        self.overlong: list[Overlong] = []

    def add(
        self,
        source: int,
        item: int,
        characters: int,
        tokens: Sized,
        whole: bool,
        was: int | None = None,
        unread: Unread | None = None,
    ) -> None:
        """A document longer than a row is split. Neighbouring pieces share a token, so no target is lost.

        One that `was` of another length, before its file was mended, keeps its places, so that no other moves.
        One that was read in part gives only its `unread` ranges, unless it now has other tokens.
        """
        self.lengths.append(count := len(tokens) if was is None else was)
        length, ranges = self.length, [(0, count)]
        if unread and unread[0] == count:
            self.unread[str(self.documents)] = unread
            ranges = [*zip(unread[1::2], unread[2::2], strict=True)]
        self.documents, self.characters = self.documents + 1, self.characters + characters
        total = min(count - 1, length) if self.config.use_truncation else count - 1
        for first, end in ranges:
            for start in range(first, min(end, total), length):
                size = min(length, min(end, total) - start)
                self.fit.add(Piece(source, item, start, size, total, tokens, whole), size)

    @property
    def may_end(self) -> bool:
        rows, tokens = len(self.fit.rows), self.fit.tokens
        if rows >= 2 * MOST_ROWS or self.fit.max_segments == 1 or tokens >= FULL * rows * self.length:
            return True
        return rows >= MOST_ROWS and -tokens % self.length <= (1 - FULL) * tokens / 2  # Packed anew, they may be.

    def rows(self, tighten: bool, seed: Sequence[int] | None) -> Sequence[Sequence[Piece]]:
        rows = self._tightened(self.fit.rows) if tighten and self.fit.max_segments <= 0 else self.fit.rows
        if seed is None:
            return rows
        # RandomState, because NumPy promises never to change its numbers.
        return [rows[index] for index in np.random.RandomState(seed).permutation(len(rows))]

    def rows_in_lane(
        self, start: int, lane: int, lanes: int, fitted: bool, seed: int | None
    ) -> Sequence[Sequence[Piece]]:
        """Returns the rows in the order in which a lane gives them, if the window is at its position `start`."""
        own = [*divmod(start, 2**32), *[lane] * (fitted and lanes > 1)]
        return self.rows(fitted and (lanes > 1 or self.length >= LONG_ROW), None if seed is None else [seed, *own])

    def _tightened(self, rows: list[list[Piece]]) -> list[list[Piece]]:
        """Documents about as long as a row leave gaps in any order. Longest first helps, and then only cuts do."""
        fewest, filled = -(-self.fit.tokens // self.length), self.fit.tokens / self.length
        if len(rows) > max(fewest, filled / FULL):
            again: FirstFit[Piece] = FirstFit(self.length, 0)
            for piece in sorted((piece for row in rows for piece in row), key=lambda piece: -piece.size):
                again.add(piece, piece.size)
            rows = min(rows, again.rows, key=len)
        cuts = self.length >= LONG_ROW and not self.config.use_truncation
        while cuts and len(rows) > max(fewest, filled / CUT_BELOW) and (fewer := self._without_one(rows)):
            rows = fewer
        return rows

    def _without_one(self, rows: list[list[Piece]]) -> list[list[Piece]] | None:
        """Pours the emptiest row into the widest gaps of the others, if they can take it."""
        rest = sorted(rows, key=lambda row: (any(piece.whole for piece in row), sum(piece.size for piece in row)))
        poured, rest = rest[0], [list(row) for row in rest[1:]]
        gaps = [(sum(piece.size for piece in row) - self.length, number) for number, row in enumerate(rest)]
        heapq.heapify(gaps)
        for piece in poured:
            while piece.size:
                least = piece.size if piece.whole else min(SHORTEST_CUT, piece.size)
                if (size := min(-gaps[0][0], piece.size)) < least:
                    return None
                rest[heapq.heapreplace(gaps, (gaps[0][0] + size, gaps[0][1]))[1]].append(piece._replace(size=size))
                piece = piece._replace(start=piece.start + size, size=piece.size - size)
        return rest
