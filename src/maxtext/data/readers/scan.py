"""Reads each document of a corpus once, in a fixed order of which any beginning is spread over all of its files."""

import itertools
import math
from collections.abc import Callable, Iterator

from maxtext.data.readers import blocks
from maxtext.data.readers.corpus import Corpus
from maxtext.data.readers.documents import Document
from maxtext.data.readers.files import fetched


def spread(count: int) -> Iterator[int]:
    """Yields each index below `count` once. A stride near the golden ratio keeps any beginning evenly spread."""
    stride = next(n for n in itertools.count(int(0.618 * count)) if math.gcd(n, count) == 1)
    return (number * stride % count for number in range(count))


def documents(corpus: Corpus, skips: Callable[[int], bool] = lambda index: False) -> Iterator[tuple[int, Document]]:
    """Yields each document with its index. One that the caller `skips` is empty, and if possible is not read."""
    items = corpus.documents
    if not (isinstance(items, blocks.Blocks) and items.in_order):
        yield from fetched(lambda n: (n, "" if skips(n) else items[n]), spread(len(items)), corpus.remote)
        return
    numbers = spread(len(items.blocks))
    while together := list(itertools.islice(numbers, blocks.SAMPLED_BLOCKS)):
        for index, document in items.in_turn(together):
            yield index, "" if skips(index) else document
