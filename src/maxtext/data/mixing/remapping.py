"""Lets a source whose files have changed go on from its place: after a record was mended, or a glob gained a shard.

A checkpoint describes each source: its files, and checksums of some documents. From those, this finds where each of the
earlier documents now is.
"""

import itertools
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from maxtext.configs.derived import shares
from maxtext.configs.files import user_path
from maxtext.configs.schema import Data
from maxtext.data import cursors
from maxtext.data.cursors import Cursor
from maxtext.data.loader import Loader
from maxtext.data.mixing import interleaving
from maxtext.data.mixing.data_source import DataSource
from maxtext.data.mixing.epochs import Mend
from maxtext.data.mixing.remainder import Readings
from maxtext.data.mixing.usage import PARTS
from maxtext.data.readers.documents import packed
from maxtext.data.tokenization import prepared
from maxtext.errors import InputError, note

MARKS, MARKS_IN_BUCKETS, MARKED_CHARACTERS = 2**10, 2**6, 2**24  # Documents of a source whose checksums are kept.
FURTHEST = 2**12  # How far from its place a marked document is looked for.
Run = list[int]  # Documents that stay together: their earlier index, their present one, and their number.


def described(data: Loader) -> list[dict[str, Any]]:
    """For the manifest."""
    found = []
    for supply in data.supplies or ():
        most = MARKS_IN_BUCKETS if supply.remote else MARKS
        sample = supply.sample(most, MARKED_CHARACTERS) if not supply.blocks and len(supply.files) < most else ()
        marks = sorted([index, _checksum(supply, index, item)] for index, item in sample)
        found.append({"key": supply.fingerprint, "files": supply.files, "blocks": supply.blocks, "marks": marks})
    return found


def carried_over(
    identity: dict[str, Any], sources: Sequence[dict[str, Any]], cursor: Cursor, data: Loader
) -> tuple[dict[str, Any], Cursor]:
    """A checkpoint's identity and cursor, as if each of its `sources` that has been mended had always been so."""
    now = {supply.fingerprint: supply for supply in data.supplies or ()}
    gone, known = [x for x in sources if x["key"] not in now], json.dumps([identity, cursor])
    left = {(PurePath(name).name, *rest): x["key"] for x in gone for name, *rest in x["files"] if rest[0]}
    for supply in (supply for key, supply in now.items() if key not in known):
        old, runs = next(((x, runs) for x in gone if (runs := _runs(x, supply))), (None, []))
        _check_not_regrouped(supply, old, left)
        if not old:
            _check_not_prepared_from(supply, gone)
            note(f"{supply.name} is new to this run, and starts from its beginning")
            continue
        gone.remove(old)
        if old["files"]:
            mend = _mend(identity, cursor, old, runs, supply)
            own = [*cursors.history(cursor, old["key"]), mend]
            cursor = cursor | {cursors.MENDS: cursor.get(cursors.MENDS, {}) | {old["key"]: own}}
            if used := cursor.get(cursors.USED, {}).get(old["key"]):
                totals = [used[0], _parts(used[1], mend, supply), *used[2:]]
                cursor[cursors.USED] = cursor[cursors.USED] | {old["key"]: totals}
        identity, cursor = json.loads(json.dumps([identity, cursor]).replace(old["key"], supply.fingerprint))
    return identity, cursor


def undescribed(identity: dict[str, Any], config: Data) -> list[dict[str, Any]]:
    """For a checkpoint of the first release, which knows a source only by its fingerprint and its paths."""
    listed = identity.get(cursors.sources_key(identity) or "", [])
    keys = [listed] if isinstance(listed, str) else [key for key, _ in listed]
    setting = config.files_key("train")
    names = [share.patterns for share in shares(setting, getattr(config, setting))]
    return [{"key": key, "name": name, "files": []} for key, name in zip(keys, names, strict=False)]


def _check_not_prepared_from(supply: DataSource, earlier: Sequence[dict[str, Any]]) -> None:
    """Shards have another order than their documents, so a source cannot take its place along to them."""
    if {source["key"] for source in earlier} & prepared.documents(user_path(file.name) for file in supply.files):
        raise InputError(
            f"{supply.name} was prepared from documents that the checkpoint has read, and cannot take their place in "
            f"the data. Go on with those documents. {cursors.RESTART}"
        )


def _check_not_regrouped(supply: DataSource, old: Any, left: dict[tuple[Any, ...], str]) -> None:
    """A source takes its place from one `old` source. `left` has the earlier source of files that may move."""
    own = {(PurePath(name).name, *rest) for name, *rest in old["files"]} if old else set()
    for file in supply.files:
        if (described := (PurePath(file.name).name, *file[1:])) in left and described not in own:
            raise InputError(
                f"{supply.name} has {file.name}, which the checkpoint has read as a part of another source. Sources "
                f"that are split or joined cannot keep their place. Group the files as before. {cursors.RESTART}"
            )


def _parts(parts: int, mend: Mend, supply: DataSource) -> int:
    """Returns the `Meter`'s count of items as if the source had always had its present size."""
    epochs = min(parts // (PARTS * mend.items), mend.epoch)
    kept = sum(length for *_, length in mend.kept)
    return epochs * PARTS * len(supply) + (parts - epochs * PARTS * mend.items) * kept // mend.items


def _mend(identity: dict[str, Any], cursor: Cursor, old: Any, runs: list[Run], supply: DataSource) -> Mend:
    count, history = sum(file[1] for file in old["files"]), cursors.history(cursor, old["key"])
    readings, dealing, epoch = Readings(supply), cursors.dealing_of(identity), 0
    for lane, own in enumerate(cursors.by_lane(cursor, dealing.lanes)):
        place = cursors.places(identity, own, with_window=True).get(interleaving.READ + old["key"], 0)
        epoch = max(epoch, readings.of_lane(lane, dealing, history, (count, old["blocks"])).last_begun(place))
    edges = sorted(edge for _, start, length in runs for edge in (start, start + length))
    added = []
    for start, end in zip([0, *edges[1::2]], [*edges[::2], len(supply)], strict=True):
        cuts = [start, *(cut for cut in supply.blocks or () if start < cut < end), end]
        added += [[low, high - low] for low, high in itertools.pairwise(cuts) if high > low]
    kept = sum(length for *_, length in runs)
    note(
        f"{supply.name} has changed, and keeps its place in epoch {epoch + 1}. {count - kept:,} of its documents or "
        f"rows are gone, and {len(supply) - kept:,} new ones come at the end of that epoch"
    )
    return Mend(epoch, count, old["blocks"], runs, added)


def _runs(old: dict[str, Any], supply: DataSource) -> list[Run]:
    """None, if this is another source."""
    if not old["files"]:
        if same := old["name"] == supply.entry.patterns:
            note(f"{supply.name} has changed. It goes on after as many documents, though not surely after the same")
        return [[]] * same
    starts = [0, *itertools.accumulate(file.documents for file in supply.files)]
    left = {number: file for number, file in enumerate(supply.files) if file.documents}
    by_content, by_name = ({file[field]: number for number, file in left.items()} for field in (2, 0))
    runs: list[Run] = []
    first = 0
    for name, count, fingerprint in old["files"]:
        same_name = by_name.get(name, -1)
        unchanged = same_name in left and left[same_name].fingerprint == fingerprint
        if (number := same_name if unchanged else by_content.get(fingerprint, -1)) in left:
            runs.append([first, starts[number], min(count, left.pop(number).documents)])
        elif count and same_name in left:
            marks = [(index - first, mark) for index, mark in old.get("marks", ()) if first <= index < first + count]
            found = _aligned(marks, count, supply, starts[same_name], left.pop(same_name).documents)
            runs += [[first + before, starts[same_name] + after, length] for before, after, length in found]
        first += count
    return runs


def _aligned(marks: Sequence[tuple[int, int]], count: int, supply: DataSource, start: int, now: int) -> Iterator[Run]:
    """Within a file that had `count` documents. A change between two marks is taken to lie just before the second."""
    shifts, missed = [(0, 0)], 0
    for number, (index, mark) in enumerate(marks, start=1):
        last = shifts[-1][1]
        direction = -1 if now - count < last else 1
        tried = (x for x in range(last, now - count + direction, direction)[:FURTHEST] if 0 <= index + x < now)
        shift = next((x for x in tried if _checksum(supply, start + index + x) == mark), None)
        missed += shift is None
        if missed > number / 2 and (missed > 8 or number == len(marks) > 1):
            return  # The file has been replaced.
        shifts += [(index, shift)] if shift is not None and shift != last else []
    for (index, shift), (end, later) in itertools.pairwise([*shifts, (count, now - count)]):
        if (length := min(end, end + later - shift) - index) > 0:
            yield [index, index + shift, length]


def _checksum(supply: DataSource, index: int, item: Any = None) -> int:
    item = supply.read(index) if item is None else item
    return zlib.crc32(packed(getattr(item, "text", item)))
