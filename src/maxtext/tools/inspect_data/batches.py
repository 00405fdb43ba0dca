"""Reads each step's batch as the training loop does, and finds the documents in it and their text."""

import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TypeVar

import numpy as np
from rich.console import Console
from rich.progress import track

from maxtext.configs.data_settings import skipped_batches, skipped_before
from maxtext.data import cursors
from maxtext.data.cursors import Cursor
from maxtext.data.loader import Loader, Read
from maxtext.data.packing.windows import Piece
from maxtext.data.tokenization.tokenizers import Tokenizer

T = TypeVar("T")
Decoder = Callable[[Sequence[int]], str]
# Control characters but the tab and the newline, and those that reverse the direction of the text after them.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def by_step(
    data: Loader, batches: Mapping[int, int], skip_batches: str, first: int, cursor: Cursor
) -> Generator[tuple[int, Read]]:
    """Yields each step from `first` on with its batch. `batches` maps each step at which the size changes to it."""
    skipped, tokens = skipped_batches(skip_batches), cursor.get(cursors.TOKENS, 0)
    for (start, size), end in zip(batches.items(), [*batches, 2**62][1:], strict=True):
        if not (stage := range(max(start, first), end)):
            continue
        with closing(data.reads(cursor | {cursors.STEP: stage.start, cursors.TOKENS: tokens}, size)) as reads:
            for step in stage:
                if not (read := next(itertools.islice(reads, skipped_before(skipped, step), None), None)):
                    return
                cursor, tokens = read.cursor, tokens + size * data.config.max_target_length
                yield step, read


def with_progress(steps: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Yields the steps, and shows a progress bar meanwhile if stderr is a terminal."""
    console = Console(stderr=True)
    return track(steps, description, total, console=console, transient=True, disable=not console.is_terminal)


def segments(read: Read, sequence: int) -> Iterator[tuple[Piece | None, np.ndarray]]:
    """Yields each segment of a sequence: the piece that it comes from, unless it is synthetic, and its positions."""
    arrays, pieces = read.batch, read.pieces[sequence] if sequence < len(read.pieces) else ()
    numbers = arrays.segments[sequence] if arrays.segments is not None else arrays.padding_mask[sequence].astype(int)
    for number in range(1, numbers.max() + 1):
        yield pieces[min(number, len(pieces)) - 1] if pieces else None, np.flatnonzero(numbers == number)


def decoder(data: Loader) -> Decoder:
    """Returns a function from ids to text. It shows the ids as numbers if the data has no tokenizer."""
    config, tokenizer = data.config, data.sources.tokenizer if data.sources else None
    if data.sources and not tokenizer and (config.tokenizer_type == "bytes" or config.tokenizer_path):
        tokenizer = Tokenizer(config, quiet=True)
    if not tokenizer:
        return lambda ids: "".join(f" {id}" for id in ids)
    vocabulary = tokenizer.vocabulary
    names = {id: name for name, id in vocabulary.specials.items()}

    def decode(ids: Sequence[int]) -> str:
        texts = []
        for is_text, run in itertools.groupby(ids, key=lambda id: id < vocabulary.size and id not in names):
            if is_text:
                texts.append(vocabulary.decode([*run]))
            else:  # A document transform can add ids that the tokenizer does not know.
                texts += [names.get(id, f"<{id}>") for id in run]
        return "".join(texts)

    return decode


def printable(text: str) -> str:
    """Returns the text with an escape sequence in place of each character that a terminal would obey."""
    return UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], text)
