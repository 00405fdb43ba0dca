"""Commits and prunes the steps in a run's checkpoints folder.

On a disk, a step is written to a temporary folder and then renamed. Buckets, and mounts of them, cannot rename a
folder. There a step is written in place, and a last file commits it. While it is written or removed, a file beside it
marks it as our temporary folder. Nothing is removed without such evidence that it is ours.
"""

import bisect
import re
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path

from maxtext.errors import Damaged, InputError, note
from maxtext.storage import access, buckets, temporary
from maxtext.storage.atomic import write_file

TEMPORARY_SUFFIX, COMMIT = ".orbax-checkpoint-tmp", "commit_success.txt"  # Orbax's names.
IN_PLACE = ".written_in_place"  # This file marks a folder on such a mount.
MARK = b"Written by maxtext-pretrain.\n"  # The content of each mark, as some uploads leave out empty files.
DAMAGED = "damaged"  # This folder of a run holds the steps that cannot be read.
UNDONE = "undone"  # This folder of a run holds what rewinds have undone.
MANIFEST = "manifest/metadata"  # The last file before the commit.
BEFORE_MANIFEST = {"items", "iter", "origin"}
CONTENTS = {*BEFORE_MANIFEST, "manifest", COMMIT, "_CHECKPOINT_METADATA"}  # The last is format 1's.
ARRAY_FILES = re.compile(r"ocdbt\.process_\d+|params\..+|array_metadatas|d|manifest\.ocdbt|_METADATA|_sharding")


def committed_steps(folder: Path) -> Iterator[Path]:
    """Yields the folders of the committed steps, newest first."""
    in_place = _written_in_place(folder)
    numbered = [path for path in access.children(folder) if path.name.isdecimal()]
    return (path for path in sorted(numbered, key=lambda path: -int(path.name)) if _is_committed(path, in_place))


def temporary_folders(folder: Path) -> set[Path]:
    """Returns the folders that one of our jobs was writing or removing."""
    found = set()
    for path in access.children(folder):
        if re.fullmatch(rf"(\d+|old|new){re.escape(TEMPORARY_SUFFIX)}", path.name) and access.is_folder(path):
            found.add(path)
        elif (marked := re.fullmatch(r"draft-(\d+)\.txt", path.name)) and access.read(path) == MARK:
            found.add(folder / marked[1])
    return {path for path in found if not _foreign_entries(path)}


def holds_only_temporary_folders(folder: Path) -> bool:
    """Returns whether nothing would be left once our temporary folders are removed."""
    uncommitted = temporary_folders(folder)
    names = {IN_PLACE} | {path.name for pending in uncommitted for path in (pending, _temporary_mark(pending))}
    return _names(folder) <= names and not any(committed_steps(folder))


def written_by_maxtext(path: Path) -> bool:
    """Returns whether a step's folder has arrays and no manifest, as those that MaxText writes do."""
    return not access.exists(path / "manifest") and access.exists(path / "items" / "_METADATA")


def unreadable(step: Path, problem: str) -> InputError:
    """Returns the error for a step that cannot be read. A step that was pruned meanwhile is not damaged."""
    withdrawn = access.exists(_temporary_mark(step)) and not access.exists(step / COMMIT)
    if withdrawn or not access.exists(step):
        return InputError(
            f"{step} was pruned while it was read. Give a newer step, or one that keep_checkpoint_period keeps."
        )
    return Damaged(problem)


def move_aside(step: Path, folder_name: str) -> Path:
    """Moves a step out of the checkpoints into another folder of its run, and returns its new path."""
    aside = step.parent.parent / folder_name / f"{step.name}-{datetime.now():%Y-%m-%d-%H%M%S-%f}"
    buckets.move(step, aside)
    return aside


class Steps:
    """Changes a checkpoints folder, on one host only. It prunes only steps that it found at first or committed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.committed = folder, [int(path.name) for path in committed_steps(folder)]
        self.in_place, self.uncommitted, self.spared = _written_in_place(folder), temporary_folders(folder), set[int]()
        if not self.in_place and not access.with_retries(folder, self._can_rename):
            for step in self.committed:
                if not access.exists(commit := folder / str(step) / COMMIT):
                    write_file(commit, MARK)
            write_file(folder / IN_PLACE, MARK)
            self.in_place = True

    def check_unknown_folders(self, first: int) -> None:
        """Refuses another program's folder with the number of a step from `first` on. A partial save is moved aside."""
        numbered = (path for path in access.children(self.folder) if path.name.isdecimal())
        unknown = (path for path in numbered if int(path.name) not in self.committed and path not in self.uncommitted)
        later = [path for path in unknown if int(path.name) >= first]
        for path in later:
            if not _looks_like_a_partial_save(path):
                raise InputError(
                    f"{path} is not a checkpoint that this trainer wrote. Move it, or use another run_name."
                )
        for path in later:  # Earlier releases did not mark temporary folders, so these may be theirs.
            aside = move_aside(path, DAMAGED)
            note(f"{path} was never completed, and is now {aside}")

    def begin(self, step: int) -> str | None:
        """Marks and returns the name of the folder to write a step into, or None if another job's is in the way."""
        path, final = self._temporary_folder(step), self.folder / str(step)
        if _is_committed(final, self.in_place) or (path not in self.uncommitted and (_names(path) or _names(final))):
            return None
        self._mark(path)
        return path.name

    def commit(self, step: int) -> None:
        """Makes a written step visible to readers. The next sweep removes its temporary mark."""
        pending = self._temporary_folder(step)
        write_file(pending / COMMIT, MARK)
        if not self.in_place:
            access.with_retries(pending, partial(_rename, pending, self.folder / str(step)))
            self.uncommitted.discard(pending)
        self.committed.append(step)

    def prune(self, newest: int, period: int | None, rewind_targets: range = range(0)) -> None:
        """Uncommits all but the `newest` steps and the multiples of `period`. The next sweep deletes their arrays.

        It also keeps what a rewind to any of the `rewind_targets` needs.
        """
        needed = _needed_by_rewinds(sorted(self.committed), rewind_targets)
        for step in sorted(self.committed)[:-newest]:
            if (period and step % period == 0) or step in self.spared or step in needed:
                continue
            path = self.folder / str(step)
            if reason := _reason_to_keep(path):
                note(f"{path} is not pruned, as {reason}")
                self.spared.add(step)
                continue
            self._uncommit(step)

    def discard_from(self, first: int) -> None:
        """Removes the steps from `first` on, the newest first. One that is not all ours is moved aside instead."""
        for step in sorted((step for step in self.committed if step >= first), reverse=True):
            path = self.folder / str(step)
            if reason := _reason_to_keep(path):
                aside = move_aside(path, UNDONE)
                note(f"{path} is undone. It is now {aside}, as {reason}")
                self.committed.remove(step)
            else:
                self._uncommit(step)
        self.sweep()

    def sweep(self) -> None:
        """Removes what a kill, a failed save or pruning has left."""
        while self.uncommitted:
            path = self.uncommitted.pop()
            if not (path.name.isdecimal() and access.exists(path / COMMIT)):
                access.with_retries(path, partial(buckets.delete, path))
            if path.name.isdecimal():
                access.with_retries(path, partial(buckets.delete, _temporary_mark(path)))

    def _uncommit(self, step: int) -> None:
        path, pending = self.folder / str(step), self._temporary_folder(step)
        self._mark(pending)
        withdraw = partial(buckets.delete, path / COMMIT) if self.in_place else partial(_rename, path, pending)
        access.with_retries(path, withdraw)
        self.committed.remove(step)

    def _temporary_folder(self, step: int) -> Path:
        return self.folder / (str(step) if self.in_place else f"{step}{TEMPORARY_SUFFIX}")

    def _mark(self, pending: Path) -> None:
        self.uncommitted.add(pending)
        if self.in_place:
            write_file(_temporary_mark(pending), MARK)

    def _can_rename(self) -> bool:
        old, new = (self.folder / f"{name}{TEMPORARY_SUFFIX}" for name in ("old", "new"))
        self.uncommitted |= {old, new}
        buckets.delete(new)
        write_file(old / COMMIT, b"")
        try:
            old.rename(new)
        except OSError:  # gcsfuse says "Too many open files". Writing in place works everywhere.
            return False
        return True


def _needed_by_rewinds(steps: list[int], targets: range) -> set[int]:
    """Returns which of the sorted steps to keep, so that one lies shortly before each target of a rewind.

    They are the last before each end of the targets, and the first among them, which serves once they have moved on.
    """
    if not targets:
        return set()
    first, last = (bisect.bisect_left(steps, end) for end in (targets[0], targets[-1]))
    return {*steps[:first][-1:], *steps[first:][:1], *steps[:last][-1:]}


def _written_in_place(folder: Path) -> bool:
    return access.is_remote(folder) or access.exists(folder / IN_PLACE)


def _is_committed(path: Path, in_place: bool) -> bool:
    """Returns whether a folder is a completed checkpoint, ours or MaxText's. It may have been damaged since."""
    if in_place and access.exists(path / COMMIT):
        return access.exists(path / MANIFEST) or access.exists(path / "items")
    # Earlier releases committed with an empty file, which an upload can have left out.
    found = access.exists(path / MANIFEST) or (not in_place and access.exists(path / "items"))
    return found and (access.exists(path / COMMIT) or not access.exists(_temporary_mark(path)))


def _temporary_mark(step: Path) -> Path:
    return step.parent / f"draft-{step.name}.txt"


def _names(folder: Path) -> set[str]:
    """Returns the names in a folder, without the hidden temporary folders in which our files are written."""
    return {path.name for path in access.children(folder) if not path.name.startswith(temporary.PREFIX)}


def _foreign_entries(step: Path) -> list[str]:
    return sorted(_names(step) - CONTENTS)


def _looks_like_a_partial_save(path: Path) -> bool:
    arrays = _names(path / "items") - {COMMIT}
    alike = _names(path) <= {*BEFORE_MANIFEST, "manifest"} and all(map(ARRAY_FILES.fullmatch, arrays))
    return alike and not access.is_file(path)


def _reason_to_keep(step: Path) -> str:
    """Returns why a step must not be pruned, or an empty string if all of it is ours."""
    if not access.is_remote(step) and step.is_symlink():
        return "it is a link"
    if access.exists(step) and b'"format_version"' not in (access.read(step / MANIFEST) or b""):
        return "it has no manifest of this trainer"
    added = _foreign_entries(step)
    return f"this trainer did not write its {added[0]}" if added else ""


def _rename(old: Path, new: Path) -> None:
    if access.exists(old):  # An attempt that gave no answer may have worked.
        old.rename(new)
