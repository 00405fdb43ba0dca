"""Draws a bounded sample of a job's training text, in the shares of its mixture. No seed or host changes it."""

import heapq
from collections.abc import Iterator

from maxtext.configs.schema import Data
from maxtext.data.held_out_documents import DocumentSplit
from maxtext.data.mixing.mixture_config import Entry, entries
from maxtext.data.readers.corpus import open_corpus
from maxtext.data.readers.documents import BadRecords
from maxtext.data.readers.hashes import text_of
from maxtext.errors import InputError

PIECE_CHARACTERS = 2**14  # A long document is drawn in pieces, so that it cannot overrun the sample's size or shares.
MEASURED_BYTES = 2**20  # So much of each source is kept, to measure a tokenizer on.


class SampledSource:
    """The text of one data source without its held-out documents, and how much of it has been drawn."""

    def __init__(self, config: Data, entry: Entry, bad_records: BadRecords) -> None:
        config = config.updated(entry.own)
        if not config.tokenizes("train"):
            raise InputError(
                f"train_tokenizer needs text, and {entry.name} has token ids. Name the text that they were made from."
            )
        self.name, self.weight = entry.name, sum(entry.weights)  # Every phase counts alike.
        self.bytes, self.documents, self.is_read_through = 0, 0.0, False
        self.first_pieces: list[str] = []
        self._split = DocumentSplit(config, entry.name, open_corpus(config, "train", entry.patterns, bad_records))
        self._pieces = self._in_epochs()

    def draw(self) -> str:
        """Returns the next piece of text, which is empty once in each epoch, at its end."""
        piece = next(self._pieces)
        if self.bytes < MEASURED_BYTES and not self.is_read_through:
            self.first_pieces.append(piece)
        self.bytes += len(piece.encode())
        return piece

    def _in_epochs(self) -> Iterator[str]:
        while True:
            for text in map(text_of, self._split.to_train_on()):  # type: ignore[arg-type]
                for start in range(0, len(text), PIECE_CHARACTERS):
                    piece = text[start : start + PIECE_CHARACTERS]
                    self.documents += len(piece) / len(text)
                    yield piece
            if not self.bytes:
                if self._split.fraction:
                    self._split.check_some_are_left()
                raise InputError(f"{self.name} holds no text. Give files with documents in them.")
            self.is_read_through = True
            yield ""


def open_sources(config: Data) -> list[SampledSource]:
    bad_records = BadRecords(config.max_bad_records)
    return [SampledSource(config, entry, bad_records) for entry in entries(config, "train")]


def pieces(config: Data, sources: list[SampledSource], most_bytes: int) -> Iterator[str]:
    """Yields pieces of text, each from the source that is furthest behind its weight.

    A small source is repeated, as in training. The sample ends at `most_bytes`, or once all sources are read through.
    """
    behind = [(0.0, number) for number in range(len(sources))]
    unfinished = set(range(len(sources)))
    while most_bytes > 0 and unfinished:
        source = sources[number := behind[0][1]]
        if piece := source.draw():
            most_bytes -= len(piece.encode())
            yield piece
        else:
            unfinished.discard(number)
        drawn = source.bytes if config.mixture_unit == "tokens" else source.documents
        heapq.heapreplace(behind, (drawn / source.weight, number))
