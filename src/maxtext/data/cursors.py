"""Cursors of several lanes, and the cursor with which a run goes on after a deliberate change of data."""

from collections.abc import Mapping
from typing import Any

from maxtext.data import mixing

Cursor = dict[str, int]  # Empty at the start.
# What the loop saves beside the stream's own entries.
TOKENS = "tokens"  # Trained on so far.
UNEVALUATED = "unevaluated"  # A signal cut an evaluation short. The resume makes it up.
ORDER = ("enable_data_shuffling", "data_shuffle_seed", "document_streams", "token_order")
TOKEN_ROWS = ("max_target_length", "olmo_max_target_sequence_length")


def of_lane(cursor: Cursor, lane: int) -> Cursor:
    return {key.partition("/")[2]: value for key, value in cursor.items() if key.startswith(f"{lane}/")}


def of_lanes(lanes: Mapping[int, Cursor]) -> Cursor:
    """A host has those of its own lanes. The union over hosts is the whole."""
    return {f"{lane}/{key}": value for lane, cursor in lanes.items() for key, value in cursor.items()}


def after_change(saved: dict[str, Any], cursor: Cursor, data: dict[str, Any]) -> Cursor | None:
    """Each source goes on from where it stands. None if the identities differ in how sources are ordered."""
    tokens = saved["dataset_type"] == "olmo_grain"
    sources = next((saved[key] for key in saved if key.endswith(("_files", "dataset_name"))), None)
    if sources is None or any(saved.get(key) != data.get(key) for key in ORDER + TOKEN_ROWS * tokens):
        return None
    if all(saved.get(key) == data.get(key) for key in {*saved, *data} - {"the ramp-up"}):
        return cursor

    def handed_on(cursor: Cursor) -> Cursor:
        return mixing.handed_on(sources, cursor, cursor.get("row" if tokens else "document", 0))

    lanes = range(saved.get("document_streams", 0))
    return of_lanes({lane: handed_on(of_lane(cursor, lane)) for lane in lanes}) if lanes else handed_on(cursor)
