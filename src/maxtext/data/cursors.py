"""A cursor is a run's place in its data. This has its parts, and how it goes on after a deliberate change of data."""

from collections.abc import Mapping
from typing import Any

from maxtext.data import mixing

Cursor = dict[str, Any]  # It fits JSON, and is empty at the start.
# What the loop saves beside the stream's own entries.
TOKENS = "tokens"  # Trained on so far.
UNEVALUATED = "unevaluated"  # A signal cut an evaluation short. The resume makes it up.
USED = "used"  # The totals of each source.
# What all lanes share.
STREAMS = "streams"  # Their number, under packing_window=fitted.
TURN = "turn"  # The lane that fills the next row that is left over.
MENDS = "mends"  # By the fingerprint of a source: the changes of its files.
STEP = "step"  # With TOKENS, it decides the phase of a mixture.
LENGTHS = "lengths"  # Of the documents of a stream's open window, so that a mended one moves no other.
# In a blend, this and a source's key lead to the cursor of that source.
SOURCE = "source."
OF_SOURCES = (SOURCE, mixing.READ)

# Entries of a stream's identity.
FITTED, BLEND, RAMP_UP = "packing_window (fitted or fixed)", "mixture_unit or mixture_phases", "the ramp-up"
ORDER = ("enable_data_shuffling", "data_shuffle_seed", "document_streams", FITTED)
TOKEN_ROWS = ("max_target_length", "olmo_max_target_sequence_length", "token_order")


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


def of_source(cursor: Cursor, key: str) -> Cursor:
    """From the cursor of a blend's lane."""
    own = cursor.get(SOURCE + key) or {name: cursor[name] for name in [mixing.READ + key] if name in cursor}
    return own | {MENDS: cursor.get(MENDS, {})}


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
        return mixing.handed_on(sources, cursor, position)

    if BLEND not in identity:
        return read(identity[sources_key(identity) or ""], cursor)
    found = {key: count for key, count in cursor.items() if key.startswith(mixing.READ)}
    for key in (key for key in cursor if key.startswith(SOURCE)):
        found |= read(key.removeprefix(SOURCE).rstrip("+"), cursor[key])
    return found


def after_change(saved: dict[str, Any], cursor: Cursor, data: dict[str, Any]) -> Cursor | None:
    """Each source goes on from where it stands. None if the identities differ in how sources are ordered."""
    changed = {key for key in {*saved, *data} if saved.get(key) != data.get(key)} - {RAMP_UP}
    before, now = sources_key(saved), sources_key(data)
    if not before or not now or changed & {*ORDER, *TOKEN_ROWS * (saved["dataset_type"] == "olmo_grain")}:
        return None
    if not changed:
        return cursor
    same_rows = not (changed & saved.keys() & data.keys()) - {before, BLEND}

    def handed_on(cursor: Cursor) -> Cursor:
        """A source that is packed by itself before and after goes on from its row, and any other from its window."""
        counts, own = places(saved, cursor), {key: cursor[key] for key in cursor if key.startswith(SOURCE)}
        if isinstance(alone := saved[before], str):
            own[SOURCE + alone] = {
                key: cursor[key] for key in ("document", "documents", "row", LENGTHS) if key in cursor
            }
            own[SOURCE + alone] |= {mixing.READ + alone: cursor.get(mixing.READ + alone, 0)}
        if same_rows and BLEND in data:
            return counts | own
        if same_rows and isinstance(alone := data[now], str) and SOURCE + alone in own:
            return counts | {mixing.READ + alone: 0} | own[SOURCE + alone]
        return counts

    lanes = [*map(handed_on, by_lane(cursor, saved.get("document_streams", 1)))]
    shared = {key: cursor[key] for key in (STREAMS, TURN, MENDS) if key in cursor}
    return (of_lanes(dict(enumerate(lanes))) if len(lanes) > 1 else lanes[0]) | shared
