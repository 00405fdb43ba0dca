"""Divides the unread part of a data source anew when its shards, its seed or its packing change.

A cursor holds each source's history: a `Remap` for each change of its files, and a `history_entry` for each of these
changes. The new shards divide the unread items of the epochs that had begun, so that none is read twice or left out.
Later epochs are as usual.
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
from maxtext.data.mixing.epochs import Epochs, Remap
from maxtext.data.mixing.order import GrainOrder
from maxtext.data.packing.windows import Unread, decode_lengths, encode_lengths
from maxtext.data.readers.blocks import TOGETHER

Size = tuple[int, Sequence[int] | None]  # A number of items, and the starts of their blocks.


class Partitioning(NamedTuple):
    """The settings that decide which items of a source each shard reads, and in which order."""

    shards: int
    fitted: bool
    seed: int | None

    @property
    def together(self) -> int:
        """The number of blocks that are shuffled into each other."""
        return max(TOGETHER // self.shards, 1) if self.fitted else TOGETHER


class Stop(NamedTuple):
    """The point at which one shard stopped reading one source."""

    place: int  # Nothing from here on has been read.
    behind: Mapping[int, Unread | None]  # Earlier places with tokens left. None: the shard has read none of them.


def history_entry(partitioning: Partitioning, stops: Sequence[Stop]) -> dict[str, Any]:
    """Returns the entry of a source's history for shards that ended at these `stops`."""
    return {"dealing": list(partitioning), "stops": [[stop.place, encode_lengths([*_numbers(stop)])] for stop in stops]}


def _numbers(stop: Stop) -> Iterator[int]:
    for place, unread in stop.behind.items():
        yield from (stop.place - place, len(unread or ()), *(unread or ()))


def _stop(place: int, text: str) -> Stop:
    numbers = iter(decode_lengths(text))
    return Stop(place, {place - back: [*itertools.islice(numbers, next(numbers))] or None for back in numbers})


class _Run(NamedTuple):
    """A run of places that one of the earlier shards left unread."""

    shard: Epochs
    places: Sequence[int]
    behind: Mapping[int, Unread | None]


class Remainder:
    """The unread items of one epoch, shard after shard, or shuffled with a `seed`."""

    def __init__(self, runs: Sequence[_Run], seed: int | None) -> None:
        self.runs, self.starts = runs, [0, *itertools.accumulate(len(run.places) for run in runs)]
        self.order = GrainOrder(len(self), 1, seed)

    def __len__(self) -> int:
        return self.starts[-1]

    def index(self, entry: int) -> int | None:
        run, place = self._locate(entry)
        return run.shard.index(place)

    def unread(self, entry: int) -> Unread | None:
        run, place = self._locate(entry)
        return run.behind.get(place) or run.shard.unread(place)

    def _locate(self, entry: int) -> tuple[_Run, int]:
        entry = self.order[entry]
        number = bisect.bisect_right(self.starts, entry) - 1
        return self.runs[number], self.runs[number].places[entry - self.starts[number]]


class SourceEpochs:
    """Makes the `Epochs` of a source's shards, which share the remainders of its history."""

    def __init__(self, source: DataSource) -> None:
        self.source = source
        self.remainders: dict[str, dict[int, Remainder]] = {}

    def for_shard(
        self, shard: int, partitioning: Partitioning, history: Sequence[Any], now: Size | None = None
    ) -> Epochs:
        """Returns one shard's order. `now` is the source's size at the end of `history`, if it has changed since."""
        source, now = copy.copy(self.source), now or (len(self.source), self.source.blocks)
        source.seed = partitioning.seed
        earlier = max((number + 1 for number, entry in enumerate(history) if isinstance(entry, dict)), default=0)
        remaps, remainders = [Remap(*entry) for entry in history[earlier:]], {}
        if earlier:
            then = (remaps[0].items, remaps[0].blocks) if remaps else now
            if (key := json.dumps([history[:earlier], then, partitioning.seed])) not in self.remainders:
                self.remainders[key] = self._remainders_after(history[:earlier], then, partitioning.seed)
            remainders = self.remainders[key]
        order_of = partial(source.order, together=partitioning.together)
        return Epochs(
            order_of, source.epochs, now, remaps, (shard, partitioning.shards), partitioning.fitted, remainders
        )

    def _remainders_after(self, history: Sequence[Any], size: Size, seed: int | None) -> dict[int, Remainder]:
        """Returns the remainder of each epoch that had begun at the last entry of `history`."""
        partitioning, stops = Partitioning(*history[-1]["dealing"]), [_stop(*stop) for stop in history[-1]["stops"]]
        shards = [self.for_shard(shard, partitioning, history[:-1], size) for shard in range(partitioning.shards)]
        last = max(shard.last_begun(stop.place) for shard, stop in zip(shards, stops, strict=True))
        runs: dict[int, list[_Run]] = defaultdict(list, {last: []})
        for shard, (start, behind) in zip(shards, stops, strict=True):
            for epoch, places in itertools.groupby(behind, key=shard.epoch):
                runs[epoch].append(_Run(shard, [*places], behind))
            while (epoch := shard.epoch(start)) <= last:
                runs[epoch].append(_Run(shard, range(start, end := shard.end(epoch)), {}))
                start = end
        shuffles = seed != partitioning.seed and not size[1]
        return {epoch: Remainder(runs[epoch], seed if shuffles else None) for epoch in sorted(runs)}


def most_open_blocks(partitioning: Partitioning, history: Sequence[Any]) -> int:
    """Returns the most blocks that a shard reads from at once, in the present order or in an earlier one."""
    earlier = (Partitioning(*entry["dealing"]) for entry in history if isinstance(entry, dict))
    return max(each.together for each in (partitioning, *earlier))
