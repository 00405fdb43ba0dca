"""Lets a data source whose files have changed go on from its place: after a record was fixed, or a glob gained a file.

A checkpoint describes each source: its files, and checksums of some documents. From those, this module finds where each
of the earlier documents now is.
"""

import itertools
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from maxtext.data import cursors
from maxtext.data.batch import MaskedTokens
from maxtext.data.cursors import Cursor
from maxtext.data.loader import Loader
from maxtext.data.mixing import interleaving
from maxtext.data.mixing.data_source import DataSource, HeldOut
from maxtext.data.mixing.epochs import Remap
from maxtext.data.mixing.resharding import SourceEpochs
from maxtext.data.mixing.usage import PARTS
from maxtext.data.readers.documents import to_bytes
from maxtext.data.tokenization import prepared
from maxtext.data.tokenization.tokenizers import Conversation
from maxtext.errors import InputError, note
from maxtext.storage.paths import user_path

MARKS, MARKS_IN_BUCKETS, MARKED_CHARACTERS = 2**10, 2**6, 2**24  # Limit the documents whose checksums are kept.
FURTHEST = 2**12  # How far from its place a marked document is looked for.
Run = list[int]  # Documents that stay together: their earlier index, their present one, and their number.


def described(data: Loader) -> list[dict[str, Any]]:
    """Returns what a checkpoint's manifest stores of each source: its files, its blocks and some checksums."""
    found = []
    for source in data.sources or ():
        most = MARKS_IN_BUCKETS if source.remote else MARKS
        sample = source.sample(most, MARKED_CHARACTERS) if not source.blocks and len(source.files) < most else ()
        marks = sorted(
            [index, _checksum(source, index, item)] for index, item in sample if not isinstance(item, HeldOut)
        )
        found.append({"key": source.fingerprint, "files": source.files, "blocks": source.blocks, "marks": marks})
    return found


def carried_over(
    identity: dict[str, Any], saved_sources: Sequence[dict[str, Any]], cursor: Cursor, data: Loader
) -> tuple[dict[str, Any], Cursor]:
    """Returns a checkpoint's identity and cursor, as if each source with changed files had always had its new ones."""
    now = {source.fingerprint: source for source in data.sources or ()}
    gone, known = [x for x in saved_sources if x["key"] not in now], json.dumps([identity, cursor])
    left = {(PurePath(name).name, *rest): x["key"] for x in gone for name, *rest in x["files"] if rest[0]}
    for source in now.values():
        if source.fingerprint in known:
            continue
        old, runs = _find_predecessor(source, gone)
        _check_not_regrouped(source, old, left)
        if not old:
            _check_not_prepared_from(source, gone)
            note(f"{source.name} is new to this run, and starts from its beginning")
            continue
        gone.remove(old)
        if old["files"]:
            remap = _remap(identity, cursor, old, runs, source)
            own = [*cursors.history(cursor, old["key"]), remap]
            cursor = cursor | {cursors.HISTORY: cursor.get(cursors.HISTORY, {}) | {old["key"]: own}}
            if used := cursor.get(cursors.USED, {}).get(old["key"]):
                totals = [used[0], _parts(used[1], remap, source), *used[2:]]
                cursor[cursors.USED] = cursor[cursors.USED] | {old["key"]: totals}
        identity, cursor = json.loads(json.dumps([identity, cursor]).replace(old["key"], source.fingerprint))
    return identity, cursor


def _find_predecessor(source: DataSource, gone: Sequence[dict[str, Any]]) -> tuple[dict[str, Any] | None, list[Run]]:
    """Returns the checkpoint's source that has become this one, if any, and the runs of documents that they share."""
    for old in gone:
        runs = _runs(old, source)
        if runs is not None:
            return old, runs
    return None, []


def _check_not_prepared_from(source: DataSource, earlier: Sequence[dict[str, Any]]) -> None:
    """Refuses files that prepare_data made from an earlier source, as they have another order than its documents."""
    if {old["key"] for old in earlier} & prepared.documents(user_path(file.name) for file in source.files):
        raise InputError(
            f"{source.name} was prepared from documents that the checkpoint has read, and cannot take their place in "
            f"the data. Go on with those documents. {cursors.RESTART}"
        )


def _check_not_regrouped(source: DataSource, old: Any, left: dict[tuple[Any, ...], str]) -> None:
    """Refuses a source with files from an earlier source other than `old`. `left` has the files that may have moved."""
    own = {(PurePath(name).name, *rest) for name, *rest in old["files"]} if old else set()
    for file in source.files:
        if (described := (PurePath(file.name).name, *file[1:])) in left and described not in own:
            raise InputError(
                f"{source.name} has {file.name}, which the checkpoint has read as a part of another source. Sources "
                f"that are split or joined cannot keep their place. Group the files as before. {cursors.RESTART}"
            )


def _parts(parts: int, remap: Remap, source: DataSource) -> int:
    """Returns the `Meter`'s count of items as if the source had always had its present size."""
    epochs = min(parts // (PARTS * remap.items), remap.epoch)
    kept = sum(length for *_, length in remap.kept)
    return epochs * PARTS * len(source) + (parts - epochs * PARTS * remap.items) * kept // remap.items


def _remap(identity: dict[str, Any], cursor: Cursor, old: Any, runs: list[Run], source: DataSource) -> Remap:
    """Returns the history entry that leads from the `old` source to this one, and tells the user of the change."""
    count, history = sum(file[1] for file in old["files"]), cursors.history(cursor, old["key"])
    source_epochs, partitioning, epoch = SourceEpochs(source), cursors.partitioning_of(identity), 0
    for shard, own in enumerate(cursors.split_shards(cursor, partitioning.shards)):
        place = cursors.places(identity, own, with_window=True).get(interleaving.READ + old["key"], 0)
        epoch = max(
            epoch, source_epochs.for_shard(shard, partitioning, history, (count, old["blocks"])).last_begun(place)
        )
    edges = sorted(edge for _, start, length in runs for edge in (start, start + length))
    added = []
    for start, end in zip([0, *edges[1::2]], [*edges[::2], len(source)], strict=True):
        cuts = [start, *(cut for cut in source.blocks or () if start < cut < end), end]
        added += [[low, high - low] for low, high in itertools.pairwise(cuts) if high > low]
    kept = sum(length for *_, length in runs)
    note(
        f"{source.name} has changed, and keeps its place in epoch {epoch + 1}. {count - kept:,} of its documents or "
        f"sequences are gone, and {len(source) - kept:,} new ones come at the end of that epoch"
    )
    return Remap(epoch, count, old["blocks"], runs, added)


def _runs(old: dict[str, Any], source: DataSource) -> list[Run] | None:
    """Returns the runs of documents that a source shares with the `old` one, or None if it is another source."""
    if not old["files"]:
        if old["name"] != source.entry.patterns:
            return None
        note(f"{source.name} has changed. It goes on after as many documents, though not surely after the same")
        return []
    starts = [0, *itertools.accumulate(file.documents for file in source.files)]
    left = {number: file for number, file in enumerate(source.files) if file.documents}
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
            found = _aligned(marks, count, source, starts[same_name], left.pop(same_name).documents)
            runs += [[first + before, starts[same_name] + after, length] for before, after, length in found]
        first += count
    return runs or None


def _aligned(marks: Sequence[tuple[int, int]], count: int, source: DataSource, start: int, now: int) -> Iterator[Run]:
    """Yields the runs of documents that an edited file has kept. It had `count` documents, and has `now`.

    A change between two marked documents is taken to lie just before the second.
    """
    shifts, missed = [(0, 0)], 0
    for number, (index, mark) in enumerate(marks, start=1):
        last = shifts[-1][1]
        direction = -1 if now - count < last else 1
        tried = (x for x in range(last, now - count + direction, direction)[:FURTHEST] if 0 <= index + x < now)
        shift = next((x for x in tried if _checksum(source, start + index + x) == mark), None)
        missed += shift is None
        if missed > number / 2 and (missed > 8 or number == len(marks) > 1):
            return  # The file has been replaced.
        if shift is not None and shift != last:
            shifts.append((index, shift))
    for (index, shift), (end, later) in itertools.pairwise([*shifts, (count, now - count)]):
        if (length := min(end, end + later - shift) - index) > 0:
            yield [index, index + shift, length]


def _checksum(source: DataSource, index: int, item: Any = None) -> int:
    item = source.read(index) if item is None else item
    if isinstance(item, MaskedTokens):  # Stored checksums count an id that is no target as -2 - id.
        item = np.where(item.is_target, item.ids, -2 - item.ids)
    return zlib.crc32(to_bytes(item.text if isinstance(item, Conversation) else item))
