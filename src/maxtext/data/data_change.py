"""Carries a run's position in its data over a deliberate change of that data."""

from collections.abc import Mapping
from typing import Any

from maxtext.configs.schema import Data
from maxtext.data import cursors
from maxtext.data.cursors import Cursor
from maxtext.data.mixing import interleaving
from maxtext.data.mixing.resharding import Stop, history_entry
from maxtext.data.packing.windows import Unread, Window, decode_lengths, unread_after


def after_change(saved: dict[str, Any], cursor: Cursor, data: dict[str, Any]) -> Cursor:
    """Returns the cursor from which each source goes on, if the data's identity changes from `saved` to `data`.

    Both must read files, and number the sequences of a token file alike.
    """
    changed = {key for key in {*saved, *data} if saved.get(key) != data.get(key)} - {cursors.RAMP_UP}
    if not changed:
        return cursor
    before, now = cursors.sources_key(saved) or "", cursors.sources_key(data) or ""
    old, new = cursors.partitioning_of(saved), cursors.partitioning_of(data)
    other_settings = (changed & saved.keys() & data.keys()) - {before, cursors.SEPARATE_PACKING}
    same_sequences = old == new and not other_settings and cursors.TRANSFORMS not in changed
    shards: list[Cursor] = []
    stops: dict[str, dict[int, Stop]] = {}
    for number, shard in enumerate(cursors.split_shards(cursor, old.shards)):
        shards.append(cursors.places(saved, shard))
        for key, sources, own in cursors.streams(saved, shard):
            # A source that is packed by itself before and after goes on from its next sequence.
            if same_sequences and key and cursors.SEPARATE_PACKING in data:
                shards[-1] |= {cursors.SOURCE + key: own}
            elif same_sequences and key and key == data[now]:
                shards[-1] |= {interleaving.READ + key: 0} | own
            else:
                for fingerprint, stop in _window_stops(saved, sources, own, number).items():
                    stops.setdefault(fingerprint, {})[number] = stop
        if old != new:
            stops = {key.removeprefix(interleaving.READ): {} for key in shards[-1]} | stops

    histories = dict(cursor.get(cursors.HISTORY, {}))
    for fingerprint, found in stops.items():
        unopened = [Stop(shard.pop(interleaving.READ + fingerprint, 0), {}) for shard in shards]
        entry = history_entry(old, [found.get(number, stop) for number, stop in enumerate(unopened)])
        histories[fingerprint] = [*cursors.history(cursor, fingerprint), entry]
    shared = ({cursors.HISTORY: histories} if histories else {}) | ({cursors.STREAMS: new.shards} if new.fitted else {})
    if old != new:
        return shared
    shared |= {key: cursor[key] for key in [cursors.TURN] if key in cursor}
    return cursors.join_shards(dict(enumerate(shards)), len(shards)) | shared


def _window_stops(identity: Mapping[str, Any], sources: Any, cursor: Cursor, shard: int) -> dict[str, Stop]:
    """Packs a stream's open window again from its documents' lengths, to find what its later sequences hold."""
    if cursors.LENGTHS not in cursor:  # Token files have no window, and the first release did not describe it.
        return {}
    window, start = (
        Window(Data.model_construct(**{key: identity[key] for key in cursors.PACKING})),
        cursor[cursors.WINDOW_START],
    )
    for number, length in enumerate(decode_lengths(cursor[cursors.LENGTHS])):
        window.add(
            0,
            number,
            0,
            range(length),
            cursors.TEMPLATE in identity,
            unread=cursor.get(cursors.UNREAD, {}).get(str(number)),
        )
    order = interleaving.from_identity(sources, cursor)
    sequences = window.sequences_in_shard(start, shard, *cursors.partitioning_of(identity))
    behind: list[dict[int, Unread | None]] = [{} for _ in order.sources]
    for number, unread in unread_after(sequences, cursor[cursors.SEQUENCE]).items():
        source, place = order[start + number]
        behind[source][place] = unread
    ends = order.read(start + window.documents)
    return {source.fingerprint: Stop(end, own) for source, end, own in zip(order.sources, ends, behind, strict=True)}
