"""Defines a cursor, which is a run's position in its data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from maxtext.data.mixing import interleaving
from maxtext.data.mixing.resharding import Partitioning

Cursor = dict[str, Any]  # It fits JSON, and is empty at the start. Checkpoints store the keys below as they are.
# The training loop saves these beside the loader's own entries.
TOKENS = "tokens"  # The number trained on so far.
UNEVALUATED = "unevaluated"  # A signal cut an evaluation short, so the resumed run starts with it.
USED = "used"  # The totals of each data source.
LOSSES = "losses"  # What rewind_on_spikes compares the next losses with. A change of the data drops it.
# All data shards share these.
STREAMS = "streams"  # The number of shards, under packing_window=fitted.
TURN = "turn"  # The shard that fills the next sequence that is left over.
HISTORY = "mends"  # By the fingerprint of a source: the changes of its files, and of how it is read.
STEP = "step"  # With TOKENS, it decides the phase of a mixture.
# Each stream of each shard has these.
SEQUENCE = "row"  # The number of sequences read, from the open window or from token files.
WINDOW_START, WINDOW_SIZE = "document", "documents"  # The position of the open window, and its number of documents.
LENGTHS = "lengths"  # The lengths of that window's documents, so that an edit of one moves no other.
UNREAD = "unread"  # What that window has of the documents that were read in part before a change.
# If each source has a stream of its own, this prefix and the source's key name the cursor of that stream.
SOURCE = "source."
SOURCE_PREFIXES = (SOURCE, interleaving.READ)

# Entries of the data's identity.
FITTED = "packing_window (fitted or fixed)"
SEPARATE_PACKING = "mixture_unit or mixture_phases"
RAMP_UP = "the ramp-up"
TEMPLATE = "the chat template, or sft_train_on_completion_only"
TRANSFORMS = "document_transforms, or their keys"
HASHED_IDS = "whether eval_fraction hashes token ids, as it does of shards without .hashes files"
PACKING = ("max_target_length", "packing", "max_segments_per_seq", "use_truncation")

# Ends each refusal of a change under which a source cannot keep its place.
RESTART = "To read all data from its beginning, give a new run_name this load_full_state_path and restart_data=true."


def join_shards(shards: Mapping[int, Cursor], count: int) -> Cursor:
    """Returns one cursor from those of some of `count` shards. The union of the hosts' results is the whole cursor."""
    if count == 1:
        return dict(shards[0])
    return {f"{shard}/{key}": value for shard, cursor in shards.items() for key, value in cursor.items()}


def split_shards(cursor: Cursor, count: int) -> list[Cursor]:
    """Returns the cursor of each of `count` shards."""
    if count == 1:
        return [cursor]
    shards: list[Cursor] = [{} for _ in range(count)]
    for key, value in cursor.items():
        shard, _, name = key.partition("/")
        if name and int(shard) < count:
            shards[int(shard)][name] = value
    return shards


def count_shards(cursor: Cursor) -> int:
    return 1 + max((int(key.partition("/")[0]) for key in cursor if "/" in key), default=0)


def source_cursor(shard: Cursor, key: str) -> Cursor:
    """Returns the cursor of one source's stream, from that of a shard in which each source has a stream."""
    read = interleaving.READ + key
    return shard.get(SOURCE + key) or ({read: shard[read]} if read in shard else {})


def history(cursor: Cursor, fingerprint: str) -> Sequence[Any]:
    """Returns the changes that the source with this fingerprint has had during the run, the oldest first."""
    return cursor.get(HISTORY, {}).get(fingerprint, ())


def partitioning_of(identity: Mapping[str, Any]) -> Partitioning:
    seed = identity["data_shuffle_seed"] if identity["enable_data_shuffling"] else None
    return Partitioning(identity.get("document_streams", 1), FITTED in identity, seed)


def implied_settings(cursor: Cursor) -> dict[str, Any]:
    """Returns the values of document_streams and packing_window with which a cursor was made, as far as it shows them.

    A program can keep a cursor without a checkpoint, and then nothing else says what `auto` stood for.
    """
    if STREAMS in cursor:
        return {"document_streams": cursor[STREAMS], "packing_window": "fitted"}
    if WINDOW_START in cursor:
        return {"document_streams": 1, "packing_window": "fixed"}
    return {"packing_window": "fixed"} if f"0/{WINDOW_START}" in cursor else {}


def sources_key(identity: Mapping[str, Any]) -> str | None:
    """Returns the key under which an identity lists its sources. Synthetic data has none."""
    return next((key for key in identity if key.endswith(("_files", "dataset_name"))), None)


def places(identity: Mapping[str, Any], cursor: Cursor, with_window: bool = False) -> dict[str, int]:
    """Returns the number of items of each source before one shard's window, by interleaving.READ and fingerprint."""

    def read(sources: Any, stream: Cursor) -> dict[str, int]:
        position = stream[WINDOW_START] if WINDOW_START in stream else stream.get(SEQUENCE, 0)
        if with_window:
            position += stream.get(WINDOW_SIZE, 0)
        return interleaving.read_counts(sources, stream, position)

    if SEPARATE_PACKING not in identity:
        return read(identity[sources_key(identity) or ""], cursor)
    counts = {key: count for key, count in cursor.items() if key.startswith(interleaving.READ)}
    for stream in streams(identity, cursor):
        counts |= read(stream.sources, stream.cursor)
    return counts


class SavedStream(NamedTuple):
    key: str | None  # That of its source, if it has only one.
    sources: Any  # As `interleaving.identity` gives them.
    cursor: Cursor


def streams(identity: Mapping[str, Any], shard: Cursor) -> list[SavedStream]:
    """Returns the streams that one shard's cursor describes."""
    if SEPARATE_PACKING in identity:
        keys = (key.removeprefix(SOURCE) for key in shard if key.startswith(SOURCE))
        return [SavedStream(key, key.rstrip("+"), shard[SOURCE + key]) for key in keys]
    sources = identity[sources_key(identity) or ""]
    if not isinstance(sources, str):
        return [SavedStream(None, sources, shard)]
    own = (WINDOW_START, WINDOW_SIZE, SEQUENCE, LENGTHS, UNREAD, interleaving.READ + sources)
    return [SavedStream(sources, sources, {key: shard[key] for key in own if key in shard})]
