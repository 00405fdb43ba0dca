"""A run's folder of checkpoints: how a step becomes whole, and how it goes.

On a disk, a step is written as a draft and then renamed. Buckets, and mounts of them, cannot rename a folder. There it
is written in place, and a last file says that it is whole. While it is written or removed, a file beside it says that
it is our draft. Nothing is removed without such evidence that it is ours.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, cast

from maxtext.errors import Damaged, InputError, note
from maxtext.storage import access, buckets, temporary
from maxtext.storage.atomic import write_file

DRAFT, COMMIT = ".orbax-checkpoint-tmp", "commit_success.txt"  # Orbax's names.
IN_PLACE = ".written_in_place"  # This file marks a folder on such a mount.
MARK = b"Written by maxtext-pretrain.\n"  # The content of each mark, as some uploads leave out empty files.
MANIFEST = "manifest/metadata"  # The last file before the commit.
BEFORE_MANIFEST = {"items", "iter", "origin"}
CONTENTS = {*BEFORE_MANIFEST, "manifest", COMMIT, "_CHECKPOINT_METADATA"}  # The last is format 1's.
ARRAY_FILES = re.compile(r"ocdbt\.process_\d+|params\..+|array_metadatas|d|manifest\.ocdbt|_METADATA|_sharding")


def whole_steps(folder: Path) -> Iterator[Path]:
    """The newest first."""
    in_place = _written_in_place(folder)
    numbered = [path for path in access.children(folder) if path.name.isdecimal()]
    return (path for path in sorted(numbered, key=lambda path: -int(path.name)) if _is_whole(path, in_place))


def drafts_in(folder: Path) -> set[Path]:
    """The folders that one of our jobs was writing or removing."""
    found = set()
    for path in access.children(folder):
        if re.fullmatch(rf"(\d+|old|new){re.escape(DRAFT)}", path.name) and access.is_folder(path):
            found.add(path)
        elif (marked := re.fullmatch(r"draft-(\d+)\.txt", path.name)) and access.read(path) == MARK:
            found.add(folder / marked[1])
    return {path for path in found if not _added_to(path)}


def holds_only_drafts(folder: Path) -> bool:
    """Whether nothing would be left once the drafts are removed."""
    drafts = drafts_in(folder)
    names = {IN_PLACE} | {path.name for draft in drafts for path in (draft, _draft_mark(draft))}
    return _names(folder) <= names and not any(whole_steps(folder))


def unreadable(step: Path, problem: str) -> InputError:
    """The error for a step that cannot be read. It is not damaged if its run has pruned it in the meantime."""
    withdrawn = access.exists(_draft_mark(step)) and not access.exists(step / COMMIT)
    if withdrawn or not access.exists(step):
        return InputError(
            f"{step} was pruned while it was read. Give a newer step, or one that keep_checkpoint_period keeps."
        )
    return Damaged(problem)


class Steps:
    """For the one host that changes the folder. It removes no whole step but ours that it found or committed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.whole = folder, [int(path.name) for path in whole_steps(folder)]
        self.in_place, self.drafts, self.spared = _written_in_place(folder), drafts_in(folder), set[int]()
        if not self.in_place and not access.with_retries(folder, self._can_rename):
            for step in self.whole:
                if not access.exists(commit := folder / str(step) / COMMIT):
                    write_file(commit, MARK)
            write_file(folder / IN_PLACE, MARK)
            self.in_place = True

    def make_way(self, first: int) -> None:
        """Refuses another program's folder that has the number of a step which is still to be saved."""
        numbered = (path for path in access.children(self.folder) if path.name.isdecimal())
        later = [x for x in numbered if first <= int(x.name) not in self.whole and x not in self.drafts]
        for path in later:
            if not _resembles_a_draft(path):
                raise InputError(
                    f"{path} is not a checkpoint that this trainer wrote. Move it, or use another run_name."
                )
        for path in later:  # Earlier releases did not mark their drafts, so these may be theirs.
            aside = self.folder.parent / "damaged" / f"{path.name}-{datetime.now():%Y-%m-%d-%H%M%S-%f}"
            buckets.move(path, aside)
            note(f"{path} was never completed, and is now {aside}")

    def draft(self, step: int) -> str | None:
        """The name of the folder to write into, or None if another job's step is in the way."""
        path, final = self._draft(step), self.folder / str(step)
        if _is_whole(final, self.in_place) or (path not in self.drafts and (_names(path) or _names(final))):
            return None
        self._mark(path)
        return path.name

    def commit(self, step: int) -> None:
        """The next sweep removes the mark of its draft."""
        draft = self._draft(step)
        write_file(draft / COMMIT, MARK)
        if not self.in_place:
            access.with_retries(draft, partial(_rename, draft, self.folder / str(step)))
            self.drafts.discard(draft)
        self.whole.append(step)

    def prune(self, newest: int, period: int | None) -> None:
        """A step stops being whole before any of its arrays goes."""
        for step in sorted(self.whole)[:-newest]:
            if (period and step % period == 0) or step in self.spared:
                continue
            path, draft = self.folder / str(step), self._draft(step)
            if reason := _reason_to_keep(path):
                note(f"{path} is not pruned, as {reason}")
                self.spared.add(step)
                continue
            self._mark(draft)
            access.with_retries(
                path, partial(_delete, path / COMMIT) if self.in_place else partial(_rename, path, draft)
            )
            self.whole.remove(step)

    def sweep(self) -> None:
        """Removes what a kill, a failed save or pruning has left."""
        while self.drafts:
            path = self.drafts.pop()
            if not (path.name.isdecimal() and access.exists(path / COMMIT)):
                access.with_retries(path, partial(_delete, path))
            if path.name.isdecimal():
                access.with_retries(path, partial(_delete, _draft_mark(path)))

    def _draft(self, step: int) -> Path:
        return self.folder / (str(step) if self.in_place else f"{step}{DRAFT}")

    def _mark(self, draft: Path) -> None:
        self.drafts.add(draft)
        if self.in_place:
            write_file(_draft_mark(draft), MARK)

    def _can_rename(self) -> bool:
        old, new = (self.folder / f"{name}{DRAFT}" for name in ("old", "new"))
        self.drafts |= {old, new}
        _delete(new)
        write_file(old / COMMIT, b"")
        try:
            old.rename(new)
        except OSError:  # gcsfuse says "Too many open files". Writing in place works everywhere.
            return False
        return True


def _written_in_place(folder: Path) -> bool:
    return access.is_remote(folder) or access.exists(folder / IN_PLACE)


def _is_whole(path: Path, in_place: bool) -> bool:
    """Whether it is a checkpoint, ours or MaxText's, that was completed. It may have been damaged since."""
    if in_place and access.exists(path / COMMIT):
        return access.exists(path / MANIFEST) or access.exists(path / "items")
    # Earlier releases committed with an empty file, which an upload can have left out.
    found = access.exists(path / MANIFEST) or (not in_place and access.exists(path / "items"))
    return found and (access.exists(path / COMMIT) or not access.exists(_draft_mark(path)))


def _draft_mark(step: Path) -> Path:
    return step.parent / f"draft-{step.name}.txt"


def _names(folder: Path) -> set[str]:
    """Without the hidden folders in which our files are written."""
    return {path.name for path in access.children(folder) if not path.name.startswith(temporary.PREFIX)}


def _added_to(step: Path) -> list[str]:
    return sorted(_names(step) - CONTENTS)


def _resembles_a_draft(path: Path) -> bool:
    arrays = _names(path / "items") - {COMMIT}
    alike = _names(path) <= {*BEFORE_MANIFEST, "manifest"} and all(map(ARRAY_FILES.fullmatch, arrays))
    return alike and not access.is_file(path)


def _reason_to_keep(step: Path) -> str:
    """Empty if all of it is ours."""
    if not access.is_remote(step) and step.is_symlink():
        return "it is a link"
    if access.exists(step) and b'"format_version"' not in (access.read(step / MANIFEST) or b""):
        return "it has no manifest of this trainer"
    added = _added_to(step)
    return f"this trainer did not write its {added[0]}" if added else ""


def _rename(old: Path, new: Path) -> None:
    if access.exists(old):  # An attempt that gave no answer may have worked.
        old.rename(new)


def _delete(path: Path) -> None:
    kind = access.kind(path)
    if kind and access.is_remote(path):
        system, key = cast(Any, path).fs, cast(Any, path).path
        with suppress(FileNotFoundError):  # A client that lost the answer has sent the request again.
            system.rm(key, recursive=True) if kind == "folder" else system.rm_file(key)
        if kind == "folder" and any(not file.endswith("/") for file in system.find(key)):
            raise ConnectionError("some files were not deleted")  # S3 can refuse some, and report success.
    elif kind:
        shutil.rmtree(path) if kind == "folder" else path.unlink()
