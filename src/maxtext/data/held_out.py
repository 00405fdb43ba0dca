"""Keeps the files that a job is scored on out of its training data, whatever path or link leads to them."""

import os
import posixpath
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from maxtext.configs.data_settings import named_files, perplexity_files, shares
from maxtext.configs.schema import Data
from maxtext.data.readers import paths
from maxtext.errors import InputError, note, warn
from maxtext.storage import access, globs

ALLOW = "train_on_eval_files=true trains on it anyway"


def trainable(config: Data, name: str, files: Sequence[Path], can_leave_out: bool = True) -> list[int]:
    """Returns the indices of the `files` of the training source `name` that it may train on."""
    held_out = ((key, _files_of(pattern)) for key, pattern in _patterns(config))
    keys = {_identity(path): key for key, matches in held_out for path in matches}
    both = {n: key for n, path in enumerate(files) if keys and (key := keys.get(_identity(path)))}
    if not both:
        return [*range(len(files))]
    shared, key = paths.some([files[n] for n in both]), " and ".join(dict.fromkeys(both.values()))
    if config.train_on_eval_files:
        warn(f"the run trains on {shared} of {key}, so those scores are not held out (train_on_eval_files)")
        return [*range(len(files))]
    if len(both) == len(files) or not can_leave_out:
        raise InputError(
            f"{name} {'has only' if can_leave_out else 'lists'} data that is held out: {shared} of {key}. "
            f"Give training and evaluation separate files. {ALLOW}."
        )
    note(f"{shared} of {name} are left out of training, as {key} holds them out")
    return [n for n in range(len(files)) if n not in both]


def check_splits(config: Data) -> None:
    """Refuses to score a data set's split that the run trains on."""
    if config.eval_interval <= 0 or config.train_on_eval_files or config.holds_out_documents:
        return
    if config.dataset_type == "tfds":
        same_name = config.dataset_name.partition(":")[0] == config.eval_dataset_name.partition(":")[0]
        key, overlap = "eval_split", same_name and config.train_split == config.eval_split
    else:
        whole = config.dataset_type == "hf" and not config.hf_eval_files
        key, overlap = "hf_eval_split", whole and _overlap(config.train_split, config.hf_eval_split)
    if overlap:
        raise InputError(
            f"{key}={getattr(config, key)} has data of train_split={config.train_split}, so it is not held out. "
            f"Give them separate splits. {ALLOW}."
        )


def _overlap(one: str, other: str) -> bool:
    """Returns whether two of Hugging Face's splits, such as train[:90%]+test, are sure to share rows."""

    def slices(split: str) -> Iterator[tuple[str, str, int, int]]:
        for part in split.replace(" ", "").split("+"):
            if found := re.fullmatch(r"([\w.-]+)(?:\[(-?\d+)?%?:(-?\d+)?%?\])?", part):
                unit = "%" if "%" in part else "rows" if found[2] or found[3] else ""
                whole = 100 if unit == "%" else 2**62
                start, stop, _ = slice(*(int(x) if x else None for x in found.groups()[1:])).indices(whole)
                yield found[1], unit, start, stop

    return any(
        name == theirs and (not unit or not their_unit or (unit == their_unit and max(start, low) < min(stop, high)))
        for name, unit, start, stop in slices(one)
        for theirs, their_unit, low, high in slices(other)
    )


def _patterns(config: Data) -> Iterator[tuple[str, str]]:
    """Yields each pattern of held-out files with its key, even if this job does not score them."""
    settings = [
        (key, text) for key in ("eval_sets", "eval_tasks") for text in named_files(key, getattr(config, key)).values()
    ]
    for key in ("grain_eval_files", "olmo_eval_files", "hf_eval_files"):
        settings += [(key, share.patterns) for share in shares(key, getattr(config, key), with_unused=True)]
    settings += [("olmo_ppl_eval_files", pattern) for _, pattern in perplexity_files(config.olmo_ppl_eval_files)]
    for key, text in settings:
        yield from (
            (key, pattern) for pattern in globs.patterns_in(text) if "://" not in pattern or _in_bucket(pattern)
        )


def _files_of(pattern: str) -> list[Path]:
    return globs.first_matches(pattern, paths.MEGATRON_SUFFIXES) or globs.in_folder(pattern)


def _in_bucket(pattern: str) -> bool:
    """Returns whether a pattern is for gs:// or s3://. The datasets library reads other addresses itself."""
    return pattern.lower().startswith(("gs://", "s3://"))


def _identity(path: Path) -> Hashable:
    """Returns what all names of a file share. Megatron's index stands for the ids beside it."""
    path = path.with_suffix({".idx": ".bin", ".IDX": ".BIN"}[path.suffix]) if path.suffix in (".idx", ".IDX") else path
    if access.is_remote(path):
        return posixpath.normpath(str(path))
    with suppress(OSError):
        if (status := path.stat()).st_ino:  # Some mounts number no files.
            return status.st_dev, status.st_ino
    return os.path.realpath(path)
