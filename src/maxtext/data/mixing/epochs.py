"""Which item of a source stands at each place of one lane, from epoch to epoch.

A lane has its own stretch of every epoch's order. If the source's files change, the epoch under way keeps its order:
items that are gone leave holes, and new ones follow the rest. Later epochs shuffle the files as they now are.
"""

import bisect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from maxtext.data.mixing.order import Order
from maxtext.data.packing.windows import Unread

OrderOf = Callable[[int, Sequence[int] | None], Order]  # Takes a number of items, and the starts of their blocks.
FEWEST_ITEMS = 64  # In a lane's stretch. A smaller source is dealt out to the lanes in turn, across its epochs.


class Mend(NamedTuple):
    """A change of a source's files. A cursor holds those of the run so far."""

    epoch: int  # The last that has the earlier order.
    items: int  # How many there were,
    blocks: Sequence[int] | None  # and in which blocks.
    kept: Sequence[Sequence[int]]  # Runs of items: the earlier index, the later one, and the length.
    added: Sequence[Sequence[int]]  # Runs of new items: the index and the length. None spans two blocks.

    def moved(self, index: int) -> int | None:
        before, after, length = self.kept[max(bisect.bisect_right(self.kept, index, key=lambda run: run[0]) - 1, 0)]
        return after + index - before if 0 <= index - before < length else None


class Left(Protocol):
    """The items of an epoch that earlier lanes have left unread."""

    def __len__(self) -> int: ...

    def index(self, entry: int) -> int | None: ...

    def unread(self, entry: int) -> Unread | None: ...


class _Span(NamedTuple):
    """Places that follow one order, over one epoch or many."""

    place: int
    epoch: int
    own: range  # Of each epoch's order.
    item: Callable[[int, int], int | None]  # From the epoch and the entry of `own`.
    mends: Sequence[Mend]  # Those that came after that order.
    left: Left | None = None


class Epochs:
    def __init__(
        self,
        order_of: OrderOf,
        limit: int,
        now: tuple[int, Sequence[int] | None],
        mends: Sequence[Any] = (),
        lane: tuple[int, int] = (0, 1),
        deals_small: bool = False,
        remainders: Mapping[int, Left] | None = None,
    ) -> None:
        """Orders have `limit` epochs. `now` is the number of items with their blocks, and `lane` is one of so many.

        `remainders` take the place of the first epochs, and are older than the `mends`.
        """
        mends = [Mend(*mend) for mend in mends]
        items, blocks = (mends[0].items, mends[0].blocks) if mends else now
        dealt = deals_small and not blocks and items < FEWEST_ITEMS * lane[1]
        (self.offset, self.stride), (number, lanes) = (lane, (0, 1)) if dealt else ((0, 1), lane)
        self.spans: list[_Span] = []
        place = epoch = 0

        def add(order: Order, first: int, last: int, later: Sequence[Mend], find: Callable[[int], int] = int) -> None:
            nonlocal place
            size = len(order) // limit
            if own := range(size * number // lanes, size * (number + 1) // lanes):
                self.spans.append(_Span(place, first, own, lambda epoch, at: find(order[epoch * size + at]), later))
                place += len(own) * (last + 1 - first)

        for begun, left in (remainders or {}).items():
            if own := range(len(left) * number // lanes, len(left) * (number + 1) // lanes):
                self.spans.append(_Span(place, begun, own, _entry_of(left), mends, left))
            place, epoch = place + len(own), begun + 1
        for count, mend in enumerate(mends):
            add(order_of(mend.items, mend.blocks), epoch, mend.epoch, mends[count:])
            epoch, starts = mend.epoch + 1, [0, *itertools.accumulate(length for _, length in mend.added)]
            if mend.added:
                new = order_of(starts[-1], starts if now[1] else None)
                add(new, mend.epoch, mend.epoch, mends[count + 1 :], _within(mend.added, starts))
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
        """Returns what is left of the document at this place, if an earlier lane has read a part of it."""
        if not self.spans[0].left:
            return None
        span, _, entry = self._locate(place)
        return span.left.unread(entry) if span.left else None

    def index(self, place: int) -> int | None:
        """None: the item that stood here is gone."""
        span, epoch, entry = self._locate(place)
        index: int | None = span.item(epoch, entry)
        for mend in span.mends:
            index = None if index is None else mend.moved(index)
        return index

    def _locate(self, place: int) -> tuple[_Span, int, int]:
        place = place * self.stride + self.offset
        span = self.spans[bisect.bisect_right(self.places, place) - 1]
        epochs, entry = divmod(place - span.place, len(span.own))
        return span, span.epoch + epochs, span.own[entry]


def _entry_of(left: Left) -> Callable[[int, int], int | None]:
    return lambda epoch, entry: left.index(entry)


def _within(runs: Sequence[Sequence[int]], starts: Sequence[int]) -> Callable[[int], int]:
    def find(number: int) -> int:
        run = bisect.bisect_right(starts, number) - 1
        return runs[run][0] + number - starts[run]

    return find
