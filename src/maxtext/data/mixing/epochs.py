"""Finds which item of a data source stands at each place of one data shard, from epoch to epoch.

A shard has its own part of every epoch's order. If the source's files change, the epoch under way keeps its order:
items that are gone leave holes, and new ones follow the rest. Later epochs shuffle the files as they now are.
"""

import bisect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from maxtext.data.mixing.order import Order
from maxtext.data.packing.windows import Unread

OrderOf = Callable[[int, Sequence[int] | None], Order]  # Takes a number of items, and the starts of their blocks.
FEWEST_ITEMS = 64  # For each shard. Shards take the items of a smaller source in turn, across its epochs.


class Remap(NamedTuple):
    """Describes one change of a source's files. A cursor holds all such changes of the run so far."""

    epoch: int  # The last epoch that has the earlier order.
    items: int  # The number of items before the change.
    blocks: Sequence[int] | None  # The bounds of their blocks.
    kept: Sequence[Sequence[int]]  # Runs of items: the earlier index, the later one, and the length.
    added: Sequence[Sequence[int]]  # Runs of new items: the index and the length. None spans two blocks.

    def moved(self, index: int) -> int | None:
        """Returns an item's index after the change, or None if it is gone."""
        before, after, length = self.kept[max(bisect.bisect_right(self.kept, index, key=lambda run: run[0]) - 1, 0)]
        return after + index - before if 0 <= index - before < length else None


class UnreadItems(Protocol):
    """The items of an epoch that were unread when the shards, the seed or the packing changed."""

    def __len__(self) -> int: ...

    def index(self, entry: int) -> int | None: ...

    def unread(self, entry: int) -> Unread | None: ...


class _Span(NamedTuple):
    """A range of places that follow one order, over one epoch or many."""

    place: int
    epoch: int
    own: range  # The shard's part of each epoch's order.
    item: Callable[[int, int], int | None]  # Maps an epoch and an entry of `own` to an index.
    remaps: Sequence[Remap]  # The changes that came after that order.
    left: UnreadItems | None = None


class Epochs:
    """Maps each place in one shard's reading of a source to its epoch and its item."""

    def __init__(
        self,
        order_of: OrderOf,
        limit: int,
        now: tuple[int, Sequence[int] | None],
        remaps: Sequence[Remap],
        shard: tuple[int, int],
        round_robin: bool,
        remainders: Mapping[int, UnreadItems],
    ) -> None:
        """Lays out the orders of `limit` epochs.

        `now` is the present number of items with their blocks, and `shard` is a shard's number with the count of
        shards. `remainders` take the place of the first epochs, and are older than the `remaps`.
        """
        items, blocks = (remaps[0].items, remaps[0].blocks) if remaps else now
        number, shards = shard
        self.offset, self.stride = 0, 1
        if round_robin and not blocks and items < FEWEST_ITEMS * shards:
            # The shards take turns in one undivided order.
            self.offset, self.stride = shard
            number, shards = 0, 1
        self.spans: list[_Span] = []
        place = epoch = 0

        def add(order: Order, first: int, last: int, later: Sequence[Remap], find: Callable[[int], int] = int) -> None:
            nonlocal place
            size = len(order) // limit
            if own := range(size * number // shards, size * (number + 1) // shards):
                self.spans.append(_Span(place, first, own, lambda epoch, at: find(order[epoch * size + at]), later))
                place += len(own) * (last + 1 - first)

        for begun, left in remainders.items():
            if own := range(len(left) * number // shards, len(left) * (number + 1) // shards):
                self.spans.append(_Span(place, begun, own, _entry_of(left), remaps, left))
            place, epoch = place + len(own), begun + 1
        for count, remap in enumerate(remaps):
            add(order_of(remap.items, remap.blocks), epoch, remap.epoch, remaps[count:])
            epoch, starts = remap.epoch + 1, [0, *itertools.accumulate(length for _, length in remap.added)]
            if remap.added:
                new = order_of(starts[-1], starts if now[1] else None)
                add(new, remap.epoch, remap.epoch, remaps[count + 1 :], _within(remap.added, starts))
        add(order_of(*now), epoch, epoch, ())
        self.places, self.first_usual = [span.place for span in self.spans], epoch

    def epoch(self, place: int) -> int:
        return self._locate(place)[1] if place >= 0 else -1

    def end(self, epoch: int) -> int:
        """Returns the first place after this epoch."""
        return bisect.bisect_right(range(2**62), epoch, key=self.epoch)

    def last_begun(self, place: int) -> int:
        """Returns the last epoch whose order is fixed, by the source's history or by reading up to this place."""
        return max(self.first_usual - 1, self.epoch(place - 1))

    def unread(self, place: int) -> Unread | None:
        """Returns what is left of the document at this place, if an earlier shard has read a part of it."""
        if not self.spans[0].left:
            return None
        span, _, entry = self._locate(place)
        return span.left.unread(entry) if span.left else None

    def index(self, place: int) -> int | None:
        """Returns the index of the item at this place, or None if a change of the files has removed it."""
        span, epoch, entry = self._locate(place)
        index: int | None = span.item(epoch, entry)
        for remap in span.remaps:
            index = None if index is None else remap.moved(index)
        return index

    def _locate(self, place: int) -> tuple[_Span, int, int]:
        place = place * self.stride + self.offset
        span = self.spans[bisect.bisect_right(self.places, place) - 1]
        epochs, entry = divmod(place - span.place, len(span.own))
        return span, span.epoch + epochs, span.own[entry]


def _entry_of(left: UnreadItems) -> Callable[[int, int], int | None]:
    return lambda epoch, entry: left.index(entry)


def _within(runs: Sequence[Sequence[int]], starts: Sequence[int]) -> Callable[[int], int]:
    """Returns a function from a number among the items of these `runs` to that item's index in its source."""

    def find(number: int) -> int:
        run = bisect.bisect_right(starts, number) - 1
        return runs[run][0] + number - starts[run]

    return find
