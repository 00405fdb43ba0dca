"""Checks that a job keeps out of training what eval_fraction held out of the run whose weights it starts from."""

from maxtext.checkpoint.manifest import Checkpoint
from maxtext.checkpoint.record import StartingPoint
from maxtext.configs.schema import Config
from maxtext.data.mixing.data_source import DataSources
from maxtext.data.tokenization import prepared
from maxtext.errors import InputError, note, warn
from maxtext.storage.paths import user_path


def check_fraction(config: Config, start: StartingPoint, sources: DataSources | None) -> None:
    """Refuses to train on documents that the checkpoint's run held out, and warns of scoring any that it trained on."""
    if not (saved := start.saved) or not sources:
        return
    theirs, ours = _fraction(saved.config), _fraction(config)
    if theirs == ours:
        return
    was = f"{saved.path} was trained with eval_fraction={theirs:g}"
    if start.kind == "own" and not config.allow_data_change:
        raise InputError(
            f"Cannot resume with eval_fraction={ours:g}: {was}. Use that, or add allow_data_change=true if the change "
            "is meant."
        )
    shared = _shared_source(saved, sources)
    if ours > theirs and shared:
        warn(f"{was}, so it may have seen documents of {shared} that are now held out. eval/avg_loss can be too low.")
    elif shared and not config.train_on_eval_files:
        raise InputError(
            f"{was}, and eval_fraction={ours:g} would train on the documents of {shared} that it held out. Set "
            f"eval_fraction={theirs:g}, or train_on_eval_files=true to train on them anyway."
        )
    elif ours < theirs:
        note(f"{was}. With eval_fraction={ours:g}, its held-out documents are trained on if this data has them")


def check_scoring(config: Config, saved: Checkpoint) -> None:
    """Warns if a checkpoint is scored on a larger share of the documents than its run held out."""
    if _fraction(config) > (theirs := _fraction(saved.config)):
        warn(f"{saved.path} was trained with eval_fraction={theirs:g}, so it may have seen documents that are scored.")


def _fraction(config: Config) -> float:
    return config.eval_fraction if config.holds_out_documents else 0


def _shared_source(saved: Checkpoint, sources: DataSources) -> str:
    """Returns the name of a source with a file that the checkpoint has read, as text or as prepared shards."""
    files = [file for source in saved.sources or () for file in source["files"] if file[1]]
    known = {source["key"] for source in saved.sources or ()} | {file[2] for file in files}
    known |= prepared.documents(user_path(file[0]) for file in files if "://" not in file[0])
    for source in sources:
        own = {source.fingerprint, *(file.fingerprint for file in source.files)}
        if known & (own | prepared.documents(user_path(file.name) for file in source.files if ".bin" in file.name)):
            return source.name
    return ""
