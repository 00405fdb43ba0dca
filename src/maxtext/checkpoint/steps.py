"""A run's folder of checkpoints: how a step becomes whole, and how it goes.

On a disk, a step is written as a draft and then renamed. Buckets, and mounts of them, cannot rename a folder. There it
is written in place, and a last file says that it is whole.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from maxtext import storage
from maxtext.configs import buckets

DRAFT, COMMIT = ".orbax-checkpoint-tmp", "commit_success.txt"  # Orbax's names.
IN_PLACE = ".written_in_place"  # This file marks a folder on such a mount.


def whole_steps(folder: Path) -> Iterator[Path]:
    """The newest first."""
    in_place = _written_in_place(folder)
    numbered = [path for path in storage.children(folder) if path.name.isdecimal()]
    return (path for path in sorted(numbered, key=lambda path: -int(path.name)) if _is_whole(path, in_place))


class Steps:
    """For the one host that changes the folder. It removes no whole step but those that it found or committed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.whole = folder, [int(path.name) for path in whole_steps(folder)]
        self.in_place = _written_in_place(folder)
        self.drafts = {
            path
            for path in storage.children(folder)
            if DRAFT in path.name or (self.in_place and path.name.isdecimal() and int(path.name) not in self.whole)
        }
        if not self.in_place and not storage.patiently(folder, self._can_rename):
            for step in self.whole:
                write(folder / str(step) / COMMIT, b"")
            write(folder / IN_PLACE, b"")
            self.in_place = True

    def draft(self, step: int) -> str | None:
        """The name of the folder to write into, or None if a whole step is in the way."""
        if _is_whole(self.folder / str(step), self.in_place):
            return None
        self.drafts.add(path := self._draft(step))
        return path.name

    def commit(self, step: int) -> None:
        draft = self._draft(step)
        write(draft / COMMIT, b"")
        if not self.in_place:
            storage.patiently(draft, partial(_rename, draft, self.folder / str(step)))
        self.drafts.discard(draft)
        self.whole.append(step)

    def prune(self, newest: int, period: int | None) -> None:
        """A step stops being whole before any of its arrays goes."""
        for step in sorted(self.whole)[:-newest]:
            if not period or step % period:
                path = self.folder / str(step)
                withdraw = (
                    partial(_delete, path / COMMIT) if self.in_place else partial(_rename, path, self._draft(step))
                )
                storage.patiently(path, withdraw)
                self.whole.remove(step)
                self.drafts.add(self._draft(step))

    def sweep(self) -> None:
        """Removes what a kill, a failed save or pruning has left."""
        while self.drafts:
            path = self.drafts.pop()
            if not (self.in_place and path.name.isdecimal() and _is_whole(path, True)):
                storage.patiently(path, partial(_delete, path))

    def _draft(self, step: int) -> Path:
        return self.folder / (str(step) if self.in_place else f"{step}{DRAFT}")

    def _can_rename(self) -> bool:
        old, new = (self.folder / f"{name}{DRAFT}" for name in ("old", "new"))
        self.drafts |= {old, new}
        _delete(new)
        write(old / COMMIT, b"")
        try:
            old.rename(new)
        except OSError:  # gcsfuse says "Too many open files". Writing in place works everywhere.
            return False
        return True


def write(file: Path, content: bytes) -> None:
    def attempt() -> None:
        with buckets.written_whole(file) as draft, draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())

    storage.patiently(file, attempt)


def _written_in_place(folder: Path) -> bool:
    return storage.is_remote(folder) or storage.exists(folder / IN_PLACE)


def _is_whole(path: Path, in_place: bool) -> bool:
    return storage.exists(path / COMMIT) if in_place else storage.is_folder(path)


def _rename(old: Path, new: Path) -> None:
    if storage.exists(old):  # An attempt that gave no answer may have worked.
        old.rename(new)


def _delete(path: Path) -> None:
    kind = storage.kind(path)
    if kind and storage.is_remote(path):
        system, key = cast(Any, path).fs, cast(Any, path).path
        with suppress(FileNotFoundError):  # A client that lost the answer has sent the request again.
            system.rm(key, recursive=True) if kind == "folder" else system.rm_file(key)
        if kind == "folder" and any(not file.endswith("/") for file in system.find(key)):
            raise ConnectionError("some files were not deleted")  # S3 can refuse some, and report success.
    elif kind:
        shutil.rmtree(path) if kind == "folder" else path.unlink()
