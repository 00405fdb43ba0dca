"""Expands a setting that lists data files."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from maxtext.errors import InputError, note, warn
from maxtext.storage import access, globs
from maxtext.storage.paths import user_path

MEGATRON_SUFFIXES = ("", ".idx", ".IDX", "/*.idx", "/*.IDX")  # Its files go by their prefix or their folder too.


def expand(
    key: str,
    patterns: str,
    suffixes: tuple[str, ...] = ("",),
    repeat: bool | None = False,
    distinct: bool = False,
    folders: bool = False,
) -> list[Path]:
    """Returns the files that comma-separated patterns match. Patterns keep their order, and their matches are sorted.

    A pattern is tried with each of `suffixes` in turn. A file that several patterns or links lead to is listed once,
    unless `repeat`. The very same pattern twice is no accident, and lists its files twice.
    With `distinct`, one path is never listed twice. With `folders`, a folder stands for all files below it.
    """
    files: list[Path] = []
    left_out: list[Path] = []
    owners: dict[str, tuple[str, Path]] = {}
    seen: set[Path] = set()
    for pattern in globs.patterns_in(patterns):
        unreadable: list[str] = []
        matches = globs.first_matches(pattern, suffixes, unreadable)
        if folders and not matches:
            matches = globs.in_folder(pattern, unreadable)
        if unreadable:
            raise InputError(f"{key}: {pattern} matches {unreadable[0]}. Fix or remove it, or narrow the pattern.")
        if not matches:
            folder = access.is_folder(user_path(pattern))
            hint = f"For the files in that folder, write {pattern.rstrip('/')}/*." if folder else "Check the path."
            hint = "That folder has none." if folder and folders else hint
            raise InputError(f"{key}: no file matches {pattern}. {hint}")
        for path in matches if repeat else dict.fromkeys(matches):
            first = owners.setdefault(_real(path), (pattern, path)) == (pattern, path)
            wanted = (first or repeat) and not (distinct and path in seen)
            (files if wanted else left_out).append(path)
            seen.add(path)
    if not files:
        raise InputError(f"{key} names no file. Give a path or a glob.")
    if left_out:
        unless = "" if distinct else ", unless read_repeated_files=true"
        note(f"{key} matches {some(left_out)} again. Each file is read once{unless}")
    if len(files) > len(owners):
        repeated = [owners[name][1] for name, count in Counter(map(_real, files)).items() if count > 1]
        note(f"{key} lists {some(repeated)} more than once, and they are read as often")
    return files


def report_empty(files: Sequence[object], lack: str) -> None:
    """Warns of files that give the run nothing, as a failed copy often leaves them."""
    if files:
        warn(f"the run gets nothing from {some(files)}, with {lack}. Check that no data is missing.")


def some(files: Sequence[object]) -> str:
    """Counts files for a message, and names the first three."""
    more = ", ..." if len(files) > 3 else ""
    return f"{len(files):,} file(s) ({', '.join(map(str, files[:3]))}{more})"


def _real(path: Path) -> str:
    """Returns a file's path without links. Megatron's shards can share an index, so the ids beside it stand for it."""
    if access.is_remote(path):
        return str(path)
    return os.path.realpath(path.with_suffix(".bin")) + ".idx" if path.suffix == ".idx" else os.path.realpath(path)
