"""A cursor is a run's place in its data. This has its parts, and how it goes on after a deliberate change of data."""

from collections.abc import Mapping, Sequence
from typing import Any

from maxtext.configs.schema import Data
from maxtext.data.mixing import interleaving
from maxtext.data.mixing.remainder import Dealing, Stop, stopped
from maxtext.data.packing.windows import Unread, Window, lengths_in, unread_after

Cursor = dict[str, Any]  # It fits JSON, and is empty at the start.
# What the loop saves beside the stream's own entries.
TOKENS = "tokens"  # Trained on so far.
UNEVALUATED = "unevaluated"  # A signal cut an evaluation short. The resume makes it up.
USED = "used"  # The totals of each source.
# What all lanes share.
STREAMS = "streams"  # Their number, under packing_window=fitted.
TURN = "turn"  # The lane that fills the next row that is left over.
MENDS = "mends"  # By the fingerprint of a source: the changes of its files, and of how it is read.
STEP = "step"  # With TOKENS, it decides the phase of a mixture.
LENGTHS = "lengths"  # Of the documents of a stream's open window, so that a mended one moves no other.
UNREAD = "unread"  # What that window has of the documents that were read in part before a change.
# In a blend, this and a source's key lead to the cursor of that source.
SOURCE = "source."
OF_SOURCES = (SOURCE, interleaving.READ)

# Entries of a stream's identity.
FITTED, BLEND, RAMP_UP = "packing_window (fitted or fixed)", "mixture_unit or mixture_phases", "the ramp-up"
TEMPLATE = "the chat template, or sft_train_on_completion_only"
# Ends each refusal of a change under which a source cannot keep its place.
RESTART = "To read all data from its beginning, give a new run_name this load_full_state_path and restart_data=true."
PACKING = ("max_target_length", "packing", "max_segments_per_seq", "use_truncation")


def of_lane(cursor: Cursor, lane: int) -> Cursor:
    return {key.partition("/")[2]: value for key, value in cursor.items() if key.startswith(f"{lane}/")}


def of_lanes(lanes: Mapping[int, Cursor]) -> Cursor:
    """A host has those of its own lanes. The union over hosts is the whole."""
    return {f"{lane}/{key}": value for lane, cursor in lanes.items() for key, value in cursor.items()}


def by_lane(cursor: Cursor, lanes: int) -> list[Cursor]:
    found: list[Cursor] = [{} for _ in range(lanes)]
    for key, value in cursor.items() if lanes > 1 else ():
        lane, _, name = key.partition("/")
        if name and int(lane) < lanes:
            found[int(lane)][name] = value
    return found if lanes > 1 else [cursor]


def lanes_in(cursor: Cursor) -> int:
    return 1 + max((int(key.partition("/")[0]) for key in cursor if "/" in key), default=0)


def of_source(cursor: Cursor, key: str) -> Cursor:
    """From the cursor of a blend's lane."""
    own = cursor.get(SOURCE + key) or {name: cursor[name] for name in [interleaving.READ + key] if name in cursor}
    return own | {MENDS: cursor.get(MENDS, {})}


def history(cursor: Cursor, fingerprint: str) -> Sequence[Any]:
    return cursor.get(MENDS, {}).get(fingerprint, ())


def dealing_of(identity: Mapping[str, Any]) -> Dealing:
    seed = identity["data_shuffle_seed"] if identity["enable_data_shuffling"] else None
    return Dealing(identity.get("document_streams", 1), FITTED in identity, seed)


def settled(cursor: Cursor) -> dict[str, Any]:
    """The values that `auto` had when this cursor was made. Those of the first release say nothing of them."""
    if STREAMS in cursor:
        return {"document_streams": cursor[STREAMS], "packing_window": "fitted"}
    if "document" in cursor:
        return {"document_streams": 1, "packing_window": "fixed"}
    return {"packing_window": "fixed"} if "0/document" in cursor else {}


def sources_key(identity: Mapping[str, Any]) -> str | None:
    return next((key for key in identity if key.endswith(("_files", "dataset_name"))), None)


def places(identity: Mapping[str, Any], cursor: Cursor, with_window: bool = False) -> dict[str, int]:
    """For one lane, the items of each source that lie before its window, by mixing.READ and the fingerprint."""

    def read(sources: Any, cursor: Cursor) -> dict[str, int]:
        position = cursor.get("document", cursor.get("row", 0)) + with_window * cursor.get("documents", 0)
        return interleaving.handed_on(sources, cursor, position)

    if BLEND not in identity:
        return read(identity[sources_key(identity) or ""], cursor)
    found = {key: count for key, count in cursor.items() if key.startswith(interleaving.READ)}
    for key in (key for key in cursor if key.startswith(SOURCE)):
        found |= read(key.removeprefix(SOURCE).rstrip("+"), cursor[key])
    return found


def after_change(saved: dict[str, Any], cursor: Cursor, data: dict[str, Any]) -> Cursor:
    """Returns the cursor from which each source goes on in the stream with the identity `data`.

    Both streams must read files, and number the rows of a token file alike.
    """
    changed = {key for key in {*saved, *data} if saved.get(key) != data.get(key)} - {RAMP_UP}
    if not changed:
        return cursor
    before, now = sources_key(saved) or "", sources_key(data) or ""
    old, new = dealing_of(saved), dealing_of(data)
    same_rows = old == new and not (changed & saved.keys() & data.keys()) - {before, BLEND}
    lanes: list[Cursor] = []
    stops: dict[str, dict[int, Stop]] = {}
    for number, lane in enumerate(by_lane(cursor, old.lanes)):
        lanes.append(places(saved, lane))
        for key, sources, own in _streams(saved, lane):
            if same_rows and key and BLEND in data:  # Packed by itself before and after, it goes on from its row.
                lanes[-1] |= {SOURCE + key: own}
            elif same_rows and key and key == data[now]:
                lanes[-1] |= {interleaving.READ + key: 0} | own
            else:
                for fingerprint, stop in _window_stops(saved, sources, own, number).items():
                    stops.setdefault(fingerprint, {})[number] = stop
        if old != new:
            stops = {key.removeprefix(interleaving.READ): {} for key in lanes[-1]} | stops

    histories = dict(cursor.get(MENDS, {}))
    for fingerprint, found in stops.items():
        unopened = [Stop(lane.pop(interleaving.READ + fingerprint, 0), {}) for lane in lanes]
        entry = stopped(old, [found.get(number, stop) for number, stop in enumerate(unopened)])
        histories[fingerprint] = [*history(cursor, fingerprint), entry]
    shared = ({MENDS: histories} if histories else {}) | ({STREAMS: new.lanes} if new.fitted else {})
    if old != new:
        return shared
    shared |= {key: cursor[key] for key in [TURN] if key in cursor}
    return (of_lanes(dict(enumerate(lanes))) if len(lanes) > 1 else lanes[0]) | shared


def _streams(identity: Mapping[str, Any], lane: Cursor) -> list[tuple[str | None, Any, Cursor]]:
    """Returns for each stream of a lane its source's key if it has only one, its sources' identity, and its cursor."""
    if BLEND in identity:
        keys = (key.removeprefix(SOURCE) for key in lane if key.startswith(SOURCE))
        return [(key, key.rstrip("+"), lane[SOURCE + key]) for key in keys]
    if not isinstance(sources := identity[sources_key(identity) or ""], str):
        return [(None, sources, lane)]
    own = ("document", "documents", "row", LENGTHS, UNREAD, interleaving.READ + sources)
    return [(sources, sources, {key: lane[key] for key in own if key in lane})]


def _window_stops(identity: Mapping[str, Any], sources: Any, cursor: Cursor, lane: int) -> dict[str, Stop]:
    """Packs a stream's open window again from its documents' lengths, to find what its later rows hold."""
    if LENGTHS not in cursor:  # Token files have no window, and the first release did not describe it.
        return {}
    window, start = Window(Data.model_construct(**{key: identity[key] for key in PACKING})), cursor["document"]
    for number, length in enumerate(lengths_in(cursor[LENGTHS])):
        window.add(0, number, 0, range(length), TEMPLATE in identity, unread=cursor.get(UNREAD, {}).get(str(number)))
    mixture = interleaving.described(sources, cursor)
    behind: list[dict[int, Unread | None]] = [{} for _ in mixture.parts]
    for number, unread in unread_after(window.rows_in_lane(start, lane, *dealing_of(identity)), cursor["row"]).items():
        source, place = mixture[start + number]
        behind[source][place] = unread
    ends = mixture.read(start + window.documents)
    return {part.fingerprint: Stop(end, own) for part, end, own in zip(mixture.parts, ends, behind, strict=True)}
