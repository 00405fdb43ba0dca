"""Ranks the documents of a batch by their excess loss."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from maxtext.data.loader import Loader, Read
from maxtext.data.packing.windows import Piece
from maxtext.tools.inspect_data.batches import decoder, segments

LISTED, EXCERPT_TOKENS = 20, 96


class Document(NamedTuple):
    """What one step has read of a document, or of a sequence of a token file."""

    step: int
    source: str
    file: str
    place: str
    loss: float  # The mean over its targets.
    targets: int
    excess: float  # The sum over its targets of their loss above the usual one.
    text: str  # The tokens with the most loss.


class _Segment(NamedTuple):
    piece: Piece | None
    sequence: int
    positions: np.ndarray
    loss: float  # The sum over its targets.
    targets: int


class Documents:
    """Finds the worst documents of batches, and their text."""

    def __init__(self, data: Loader, usual_loss: float) -> None:
        self._sources, self._usual, self._decode = data.sources, usual_loss, decoder(data)
        tokenizer = data.sources.tokenizer if data.sources else None
        self._specials: Collection[int] = set(tokenizer.vocabulary.specials.values()) if tokenizer else ()

    def worst(self, step: int, read: Read, losses: np.ndarray) -> list[Document]:
        """Returns a batch's documents with the most excess loss. `losses` has that of each token."""
        found: dict[tuple[int, ...], list[_Segment]] = {}
        for sequence in range(len(losses)):
            for piece, inside in segments(read, sequence):
                if targets := int(read.batch.loss_mask[sequence, inside].sum()):
                    segment = _Segment(piece, sequence, inside, float(losses[sequence, inside].sum()), targets)
                    found.setdefault(piece[:2] if piece else (sequence,), []).append(segment)
        ranked = sorted(found.values(), key=lambda parts: _rank(self._excess(parts)))
        return [self._document(step, read, losses, parts) for parts in ranked[:LISTED]]

    def _excess(self, parts: Iterable[_Segment]) -> float:
        return sum(part.loss - self._usual * part.targets for part in parts)

    def _document(self, step: int, read: Read, losses: np.ndarray, parts: list[_Segment]) -> Document:
        piece, sequence, inside, _, _ = min(parts, key=lambda part: _rank(self._excess([part])))
        window = np.ones(min(EXCERPT_TOKENS, len(inside)))
        start = int(np.convolve(losses[sequence, inside], window, "valid").argmax())
        ids = read.batch.inputs[sequence, inside[start : start + len(window)]].tolist()
        ids = ids[1:] if ids[0] in self._specials else ids  # Such as the one that begins a document.
        source, file, place = "synthetic", "", f"sequence {sequence + 1}"
        if piece and self._sources:
            source = self._sources[piece.source].name
            file, _, place = self._sources[piece.source].place(piece.item).rpartition(", ")
            if self._sources[piece.source].config.reads_documents and piece.start + start:
                place += f", from token {piece.start + start:,}"
        targets = sum(part.targets for part in parts)
        loss = sum(part.loss for part in parts) / targets
        return Document(step, source, file, place, loss, targets, self._excess(parts), self._decode(ids))


def worst_first(documents: Iterable[Document]) -> list[Document]:
    """Returns the documents to list, of those of several steps."""
    return sorted(documents, key=lambda document: _rank(document.excess))[:LISTED]


def _rank(excess: float) -> float:
    return -excess if math.isfinite(excess) else -math.inf
