"""Finds the position in the data from which a job goes on, for `train`, `inspect_data` and the checks of `launch`."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from maxtext.checkpoint import migrations, suitability
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.checkpoint.record import StartingPoint
from maxtext.configs.data_settings import mixture_phase
from maxtext.configs.schema import Config
from maxtext.data import cursors
from maxtext.data.cursors import RESTART, Cursor
from maxtext.data.data_change import after_change
from maxtext.data.loader import Loader
from maxtext.data.mixing import interleaving, remapping
from maxtext.data.mixing.data_source import DataSource
from maxtext.errors import InputError, note
from maxtext.resume import length, maxtext_checkpoints

# With these, the sequences of a token file are other sequences, or come in another order.
TOKEN_ORDER_KEYS = ("max_target_length", "olmo_max_target_sequence_length", "token_order")


class Position(NamedTuple):
    """A job's first step, the tokens that were trained on before it, and the cursor of its batch."""

    step: int
    tokens: int
    cursor: Cursor


def at_start(config: Config, start: StartingPoint, data: Loader, batches: Mapping[int, int]) -> Position:
    """Returns the position at which a job starts. `batches` maps each step at which the batch size changes to it."""
    if not (path := length.continued_step(start)):
        return Position(0, 0, {})
    step, size = length.steps_done(path), batches[max(batches)]
    if not start.saved:
        maxtext_checkpoints.check_data_may_restart(config, path)
        return Position(step, step * size * config.max_target_length, {})
    suitability.check_skipped(start.saved, config, step)
    cursor = after(start.saved, config, identity_of(data, batches), size, data, own=start.kind == "own")
    return Position(step, length.tokens_done(start.saved), cursor)


def identity_of(data: Loader, batches: Mapping[int, int]) -> dict[str, Any]:
    """Returns the data's identity as a checkpoint stores it, which includes any ramp-up of the batch size."""
    return data.identity | ({cursors.RAMP_UP: [list(stage) for stage in batches.items()]} if len(batches) > 1 else {})


def after(
    saved: Checkpoint, config: Config, identity: dict[str, Any], batch: int, data: Loader | None, own: bool
) -> Cursor:
    """Returns the cursor from which each source goes on after a checkpoint, or refuses where one cannot.

    `identity` and `batch` are those of the job. With its `data`, a source whose files have changed keeps its place.
    """
    cursor = saved.cursor
    totals = {key: cursor[key] for key in (cursors.TOKENS, cursors.UNEVALUATED) if key in cursor}
    if config.restart_data and not own:
        note("the data starts from its beginning, as restart_data=true")
        return totals | {cursors.USED: {}}
    other = suitability.changed_data(saved, identity, batch, config, own)
    if not (cursors.sources_key(saved.data) and cursors.sources_key(identity)):  # Synthetic data has no place.
        return totals | {cursors.USED: {}} if other else cursor
    theirs = _with_shards(saved.data, saved.config, cursors.count_shards(cursor))
    ours = _with_shards(identity, config, data.shards if data else cursors.count_shards(cursor))
    if not other and theirs == ours:
        return cursor
    if data:
        saved_sources = saved.sources or migrations.sources_without_files(saved.data, saved.config)
        cursor = _renumber_token_files(saved, saved_sources, cursor, config, batch, data)
        theirs, cursor = remapping.carried_over(theirs, saved_sources, cursor, data)
        _check_reordering(theirs, ours, cursor, data)
    _check_weights_count(saved, config, theirs, ours)
    note(f"each source goes on from where it was. These differ from the checkpoint's: {other or 'document_streams'}")
    used = {key: cursor[key] for key in [cursors.USED] if key in cursor}
    return after_change(theirs, cursor, ours) | totals | used


def _with_shards(identity: dict[str, Any], config: Config, shards: int) -> dict[str, Any]:
    """Adds the shards to the identity of a mixture's JSON with only token files, which is sharded but omits that."""
    if not config.reads_documents or "packing" in identity:
        return identity
    return (
        identity | {"document_streams": shards} | ({cursors.FITTED: True} if config.packing_window != "fixed" else {})
    )


def _renumber_token_files(
    saved: Checkpoint, saved_sources: list[dict[str, Any]], cursor: Cursor, config: Config, batch: int, data: Loader
) -> Cursor:
    """Returns the cursor with each token file's place renumbered for the job, or refuses where that is impossible.

    Token files are shuffled by sequence, so their places depend on its length, and for OLMo-core on the batch size.
    """
    theirs, sources = saved.config, [x for x in data.sources or () if not x.config.reads_documents]
    changed = [key for key in TOKEN_ORDER_KEYS if getattr(theirs, key) != getattr(config, key)]
    all_tokens = theirs.dataset_type == config.dataset_type == "olmo_grain"
    # OLMo-core shuffles runs of this many tokens, whatever the sequences into which they are cut.
    same_runs = all_tokens and changed == ["max_target_length"] and config.olmo_max_target_sequence_length
    known = json.dumps([saved.data, cursor])
    for source in sources if changed else ():
        unchanged = source.fingerprint in known and not cursors.history(cursor, source.fingerprint)
        if _was_read(source, known, saved_sources) and not (same_runs and unchanged):
            earlier = ", ".join(f"{key}={getattr(theirs, key)}" for key in changed)
            raise InputError(
                f"{source.name} cannot keep its place: token files are shuffled by sequence, and {saved.path} read "
                f"them with {earlier}. Use that, or other files. {RESTART}"
            )
    if changed and not same_runs:
        return {} if theirs.dataset_type == "olmo_grain" else cursor
    if not (all_tokens and config.token_order == "olmo_core" and (changed or batch != saved.global_batch)):
        return cursor
    was, now = theirs.max_target_length, config.max_target_length
    counts = {x["key"]: sum(file[1] for file in x["files"]) for x in saved_sources}
    counts |= {source.fingerprint: len(source) * now // was for source in sources}

    def renumbered(fingerprint: str, place: int) -> int:
        """Returns a place in the new numbering. Each epoch leaves out the sequences that fill no batch."""
        if not (sequences := counts.get(fingerprint)) or cursors.history(cursor, fingerprint):
            return -(-place * was // now)
        epoch, sequence = divmod(place, sequences // saved.global_batch * saved.global_batch)
        per_epoch = sequences * was // now // batch * batch
        return epoch * per_epoch + min(-(-sequence * was // now), per_epoch)

    places = cursors.places(saved.data, cursor).items()
    found: Cursor = {key: renumbered(key.removeprefix(interleaving.READ), place) for key, place in places}
    found |= {cursors.HISTORY: cursor[cursors.HISTORY]} if cursors.HISTORY in cursor else {}
    if cursors.USED in cursor:
        found[cursors.USED] = {
            key: [tokens, parts * was // now, *more] for key, (tokens, parts, *more) in cursor[cursors.USED].items()
        }
    return found


def _was_read(source: DataSource, known: str, saved_sources: list[dict[str, Any]]) -> bool:
    """Returns whether the checkpoint has read a source of token files, or one of its files, at any sequence length."""
    files = {fingerprint for saved in saved_sources for *_, fingerprint in saved["files"]}
    return source.fingerprint.partition("x")[0] in known or any(file.fingerprint in files for file in source.files)


def _check_reordering(theirs: dict[str, Any], ours: dict[str, Any], cursor: Cursor, data: Loader) -> None:
    """Refuses a new seed for a source without random access, as the unread rest of its epoch would be shuffled."""
    if cursors.partitioning_of(ours).seed in (None, cursors.partitioning_of(theirs).seed):
        return
    known = json.dumps([cursor, theirs])
    for source in data.sources or ():
        if source.blocks and source.fingerprint in known:
            raise InputError(
                f"{source.name} is read a block at a time, so its unread part cannot be shuffled again. Use the "
                "checkpoint's data_shuffle_seed and enable_data_shuffling, with skip_batches to avoid a spike. "
                f"{RESTART}"
            )


def _check_weights_count(saved: Checkpoint, config: Config, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    """Refuses new weights of a mixture that one of the checkpoint's own phases would override."""
    phase = mixture_phase(config, length.steps_done(saved.path), length.tokens_done(saved))
    if not phase or config.mixture_phases[phase - 1] not in saved.config.mixture_phases:
        return
    before, now = ({key: x for key, x in each[cursors.sources_key(each) or ""] if x} for each in (theirs, ours))
    if sorted(before.values()) != sorted(now.values()) or any(before.get(key, x) != x for key, x in now.items()):
        raise InputError(
            "The mixture's weights have changed, but a phase of mixture_phases has begun and would override them. "
            "Add mixture_phases=[], or give the new weights in a phase."
        )
