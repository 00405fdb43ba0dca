"""Packs a window of documents into sequences, and shuffles those."""

import base64
import heapq
import zlib
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data.batch import Tokens
from maxtext.data.packing.sequences import FirstFit

# These decide the sequences of packing_window=fitted, so they are part of the checkpoint format.
FULL = 0.99  # A window that has reached its size ends once its sequences are this full,
MOST_SEQUENCES = 64  # or else when it has between this many and twice as many.
# Where sequences of this length or more are still less full than this, their gaps get parts of other documents.
LONG_SEQUENCE, CUT_BELOW, SHORTEST_CUT = 2**13, 0.982, 2**7
# Describes a partly read document: its number of tokens, then the start and the end of each unread range.
Unread = Sequence[int]


class Piece(NamedTuple):
    """Consecutive positions of a document, or a sequence of a token file."""

    source: int
    item: int  # Its index in that source.
    start: int
    size: int
    total: int  # The positions of the whole item.
    tokens: Any = None  # The tokens of the whole document.
    whole: bool = False  # Whether to spare it any cut that its length does not force.

    @property
    def segment(self) -> Tokens:
        return self.tokens[self.start : self.start + self.size + 1]


class Overlong(NamedTuple):
    """A conversation that did not fit in a sequence."""

    source: int
    item: int
    skipped: bool  # Otherwise its first turns were kept.


def overlong_by_sequence(sequences: Sequence[Sequence[Piece]], overlong: Sequence[Overlong]) -> list[list[Overlong]]:
    """Returns the conversations that count with each sequence: its shortened ones, and a share of those skipped."""
    shortened = {(each.source, each.item): each for each in overlong if not each.skipped}
    found = [
        [shortened[piece[:2]] for piece in sequence if piece[:2] in shortened] if shortened else []
        for sequence in sequences
    ]
    skipped = [each for each in overlong if each.skipped] if sequences else []
    for number, each in enumerate(skipped):
        found[number * len(sequences) // len(skipped)].append(each)
    return found


def encode_lengths(lengths: Sequence[int]) -> str:
    """Compresses a list of numbers into the text that a cursor stores."""
    return base64.b85encode(zlib.compress(np.array(lengths, "<i4").view(np.uint8).reshape(-1, 4).T.tobytes())).decode()


def decode_lengths(text: str) -> list[int]:
    """Returns the numbers that `encode_lengths` has compressed."""
    planes = np.frombuffer(zlib.decompress(base64.b85decode(text)), np.uint8).reshape(4, -1)
    return planes.T.copy().view("<i4").ravel().tolist()


def unread_after(sequences: Sequence[Sequence[Piece]], done: int) -> dict[int, Unread | None]:
    """Returns what is left of each document once `done` sequences are read. None means that all of it is left."""
    begun = {piece.item for sequence in sequences[:done] for piece in sequence}
    left: dict[int, list[int]] = {}
    for piece in sorted(
        (piece for sequence in sequences[done:] for piece in sequence), key=lambda piece: (piece.item, piece.start)
    ):
        numbers = left.setdefault(piece.item, [len(piece.tokens)])
        if len(numbers) > 1 and numbers[-1] == piece.start:
            numbers[-1] += piece.size
        else:
            numbers += [piece.start, piece.start + piece.size]
    return {item: numbers if item in begun else None for item, numbers in left.items()}


class Window:
    """The documents that are packed together."""

    def __init__(self, config: Data) -> None:
        self.config, self.length = config, config.max_target_length
        self.fit: FirstFit[Piece] = FirstFit(self.length, config.max_segments_per_seq if config.packing else 1)
        self.documents = self.characters = 0
        self.lengths: list[int] = []  # The number of tokens of each document.
        self.unread: dict[str, Unread] = {}  # By the number of the document in this window.
        self.resized = 0  # The number of documents that are cut or padded to their `saved_length`.
        self.overlong: list[Overlong] = []
        self.held_out: list[int] = []  # The source of each document that eval_fraction has emptied.

    def add(
        self,
        source: int,
        item: int,
        characters: int,
        tokens: Sized,
        whole: bool,
        saved_length: int | None = None,
        unread: Unread | None = None,
    ) -> None:
        """Packs a document. A long one is split into pieces that share a token, so that no target is lost.

        One that had a `saved_length` before its file was edited keeps that many positions, so that no other moves.
        One that was read in part gives only its `unread` ranges, unless it now has other tokens.
        """
        count = len(tokens) if saved_length is None else saved_length
        self.lengths.append(count)
        self.resized += count != len(tokens)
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
        """Whether the sequences are full enough, or numerous enough, for a window that has reached its size to end."""
        sequences, tokens = len(self.fit.sequences), self.fit.tokens
        if sequences >= 2 * MOST_SEQUENCES or self.fit.max_segments == 1 or tokens >= FULL * sequences * self.length:
            return True
        # Packing them again may fill them.
        return sequences >= MOST_SEQUENCES and -tokens % self.length <= (1 - FULL) * tokens / 2

    def sequences(self, tighten: bool, seed: Sequence[int] | None) -> Sequence[Sequence[Piece]]:
        """Returns the packed sequences, shuffled if there is a seed. `tighten` packs them again to reduce padding."""
        sequences = self.fit.sequences
        if tighten and self.fit.max_segments <= 0:
            sequences = self._tightened(sequences)
        if seed is None:
            return sequences
        # RandomState, because NumPy promises never to change its numbers.
        return [sequences[index] for index in np.random.RandomState(seed).permutation(len(sequences))]

    def sequences_in_shard(
        self, start: int, shard: int, shards: int, fitted: bool, seed: int | None
    ) -> Sequence[Sequence[Piece]]:
        """Returns the sequences in the order in which a shard gives them, if the window is at position `start`."""
        tighten = fitted and (shards > 1 or self.length >= LONG_SEQUENCE)
        if seed is None:
            return self.sequences(tighten, None)
        seeds = [seed, *divmod(start, 2**32)]
        if fitted and shards > 1:
            seeds.append(shard)
        return self.sequences(tighten, seeds)

    def _tightened(self, sequences: list[list[Piece]]) -> list[list[Piece]]:
        """Returns fewer sequences if possible, by packing the longest pieces first and then by cutting documents.

        Documents about as long as a sequence leave gaps in any order, which only cuts can fill.
        """
        fewest, filled = -(-self.fit.tokens // self.length), self.fit.tokens / self.length
        if len(sequences) > max(fewest, filled / FULL):
            again: FirstFit[Piece] = FirstFit(self.length, 0)
            for piece in sorted((piece for sequence in sequences for piece in sequence), key=lambda piece: -piece.size):
                again.add(piece, piece.size)
            sequences = min(sequences, again.sequences, key=len)
        cuts = self.length >= LONG_SEQUENCE and not self.config.use_truncation
        while cuts and len(sequences) > max(fewest, filled / CUT_BELOW) and (fewer := self._with_one_fewer(sequences)):
            sequences = fewer
        return sequences

    def _with_one_fewer(self, sequences: list[list[Piece]]) -> list[list[Piece]] | None:
        """Moves the emptiest sequence's tokens into the widest gaps of the others. Returns None if they do not fit."""
        rest = sorted(
            sequences,
            key=lambda sequence: (any(piece.whole for piece in sequence), sum(piece.size for piece in sequence)),
        )
        emptiest, rest = rest[0], [list(sequence) for sequence in rest[1:]]
        gaps = [(sum(piece.size for piece in sequence) - self.length, number) for number, sequence in enumerate(rest)]
        heapq.heapify(gaps)
        for piece in emptiest:
            while piece.size:
                least = piece.size if piece.whole else min(SHORTEST_CUT, piece.size)
                if (size := min(-gaps[0][0], piece.size)) < least:
                    return None
                gap, widest = gaps[0]
                heapq.heapreplace(gaps, (gap + size, widest))
                rest[widest].append(piece._replace(size=size))
                piece = piece._replace(start=piece.start + size, size=piece.size - size)
        return rest
