"""The part of a source that was unread when its lanes, its seed or its packing changed.

A cursor holds each source's history: its `Mend`s, and a record from `stopped` for each such change. The new lanes
divide the unread items of the epochs that had begun, so that none is read twice or left out. Later epochs are as usual.
"""

import bisect
import copy
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from maxtext.data.mixing.data_source import DataSource
from maxtext.data.mixing.epochs import Epochs, Mend
from maxtext.data.mixing.order import grain_order
from maxtext.data.packing.windows import Unread, lengths_in, spelled
from maxtext.data.readers.blocks import TOGETHER

Size = tuple[int, Sequence[int] | None]  # A number of items, and the starts of their blocks.


class Dealing(NamedTuple):
    """The settings that decide which items of a source each lane reads, and in which order."""

    lanes: int
    fitted: bool
    seed: int | None

    @property
    def together(self) -> int:
        """The number of blocks that are shuffled into each other."""
        return max(TOGETHER // self.lanes, 1) if self.fitted else TOGETHER


class Stop(NamedTuple):
    """Where one lane stood in one source."""

    place: int  # Nothing from here on has been read.
    behind: Mapping[int, Unread | None]  # Earlier places with tokens left. None: the lane has read none of them.


def stopped(dealing: Dealing, stops: Sequence[Stop]) -> dict[str, Any]:
    """Returns the entry of a source's history for lanes that ended at these `stops`."""
    return {"dealing": list(dealing), "stops": [[stop.place, spelled([*_numbers(stop)])] for stop in stops]}


def _numbers(stop: Stop) -> Iterator[int]:
    for place, unread in stop.behind.items():
        yield from (stop.place - place, len(unread or ()), *(unread or ()))


def _stop(place: int, text: str) -> Stop:
    numbers = iter(lengths_in(text))
    return Stop(place, {place - back: [*itertools.islice(numbers, next(numbers))] or None for back in numbers})


class _Run(NamedTuple):
    """Unread places of one of the earlier lanes."""

    lane: Epochs
    places: Sequence[int]
    behind: Mapping[int, Unread | None]


class Remainder:
    """The unread items of one epoch, lane after lane, or shuffled with a `seed`."""

    def __init__(self, runs: Sequence[_Run], seed: int | None) -> None:
        self.runs, self.starts = runs, [0, *itertools.accumulate(len(run.places) for run in runs)]
        self.order = grain_order(len(self), 1, seed)

    def __len__(self) -> int:
        return self.starts[-1]

    def index(self, entry: int) -> int | None:
        run, place = self._locate(entry)
        return run.lane.index(place)

    def unread(self, entry: int) -> Unread | None:
        run, place = self._locate(entry)
        return run.behind.get(place) or run.lane.unread(place)

    def _locate(self, entry: int) -> tuple[_Run, int]:
        entry = self.order[entry]
        number = bisect.bisect_right(self.starts, entry) - 1
        return self.runs[number], self.runs[number].places[entry - self.starts[number]]


class Readings:
    """Makes the `Epochs` of a source's lanes, which share the remainders of its history."""

    def __init__(self, supply: DataSource) -> None:
        self.supply = supply
        self.remainders: dict[str, dict[int, Remainder]] = {}

    def of_lane(self, lane: int, dealing: Dealing, history: Sequence[Any], now: Size | None = None) -> Epochs:
        """`now` is the source's size at the end of this `history`, if it has changed again since."""
        supply, now = copy.copy(self.supply), now or (len(self.supply), self.supply.blocks)
        supply.seed = dealing.seed
        earlier = max((number + 1 for number, entry in enumerate(history) if isinstance(entry, dict)), default=0)
        mends, remainders = [Mend(*entry) for entry in history[earlier:]], {}
        if earlier:
            then = (mends[0].items, mends[0].blocks) if mends else now
            if (key := json.dumps([history[:earlier], then, dealing.seed])) not in self.remainders:
                self.remainders[key] = self._left_by(history[:earlier], then, dealing.seed)
            remainders = self.remainders[key]
        order_of = partial(supply.order, together=dealing.together)
        return Epochs(order_of, supply.epochs, now, mends, (lane, dealing.lanes), dealing.fitted, remainders)

    def _left_by(self, history: Sequence[Any], size: Size, seed: int | None) -> dict[int, Remainder]:
        """Returns the remainder of each epoch that had begun at the last entry of `history`."""
        dealing, stops = Dealing(*history[-1]["dealing"]), [_stop(*stop) for stop in history[-1]["stops"]]
        lanes = [self.of_lane(lane, dealing, history[:-1], size) for lane in range(dealing.lanes)]
        last = max(lane.last_begun(stop.place) for lane, stop in zip(lanes, stops, strict=True))
        runs: dict[int, list[_Run]] = defaultdict(list, {last: []})
        for lane, (start, behind) in zip(lanes, stops, strict=True):
            for epoch, places in itertools.groupby(behind, key=lane.epoch):
                runs[epoch].append(_Run(lane, [*places], behind))
            while (epoch := lane.epoch(start)) <= last:
                runs[epoch].append(_Run(lane, range(start, end := lane.end(epoch)), {}))
                start = end
        shuffles = seed != dealing.seed and not size[1]
        return {epoch: Remainder(runs[epoch], seed if shuffles else None) for epoch in sorted(runs)}


def most_together(dealing: Dealing, history: Sequence[Any]) -> int:
    """Returns the most blocks that a lane reads from at once, in the present order or in an earlier one."""
    earlier = (Dealing(*entry["dealing"]) for entry in history if isinstance(entry, dict))
    return max(each.together for each in (dealing, *earlier))
