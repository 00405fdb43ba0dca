"""Finds the files that match a glob, on a disk or in a bucket.

The globs of Python and fsspec skip a folder whose listing fails, and a run would then train without its files.
"""

import fnmatch
import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from maxtext.errors import InputError, note
from maxtext.storage import access
from maxtext.storage.paths import user_path


def patterns_in(text: str) -> list[str]:
    """Splits a setting at its commas. A local file can have commas in its name."""
    with suppress(InputError):  # A list can be longer than a name may be.
        if "://" not in text and access.is_file(Path(text)):
            return [text]
    return [*filter(None, map(str.strip, text.split(",")))]


def matches(pattern: str, unreadable: list[str] | None = None) -> list[Path]:
    """Returns the files that match, sorted. A file whose literal name is the pattern is the only match.

    `unreadable` gets the broken links and forbidden folders that match, each of which may stand for missing data.
    """
    if access.is_file(path := user_path(pattern)):
        return [path]
    if not glob.has_magic(pattern):
        return []
    if access.is_remote(path):
        scheme, _, bucket, *parts = pattern.split("/")
        root = user_path(f"{scheme}//{bucket}")
    else:
        root, parts = Path(), list(path.parts)
    return sorted(_matches_below(root, [*filter(None, parts)], [] if unreadable is None else unreadable), key=str)


def first_matches(pattern: str, suffixes: Sequence[str], unreadable: list[str] | None = None) -> list[Path]:
    """Returns the matches of the pattern with the first of these suffixes that gives any."""
    for suffix in suffixes:
        if found := matches(pattern + suffix, unreadable):
            return found
    return []


def in_folder(name: str, unreadable: list[str] | None = None) -> list[Path]:
    """Returns the files in a folder and in all folders below it, sorted. Anything but a folder has none."""
    return matches(f"{glob.escape(name.rstrip('/'))}/**", unreadable) if access.is_folder(user_path(name)) else []


def _matches_below(folder: Path, parts: Sequence[str], unreadable: list[str]) -> Iterator[Path]:
    part, *rest = parts
    if rest and not glob.has_magic(part):
        yield from _matches_below(folder / part, rest, unreadable)
        return
    if part == "**":
        yield from _matches_below(folder, rest or ["*"], unreadable)
    for name, is_folder in access.with_retries(folder, lambda: _entries(folder, part, unreadable)):
        if not is_folder and not rest and part != "**":
            yield folder / name
        elif is_folder and (rest or part == "**"):
            yield from _matches_below(folder / name, parts if part == "**" else rest, unreadable)


def _entries(folder: Any, pattern: str, unreadable: list[str]) -> list[tuple[str, bool]]:
    """Returns the matching names, each with whether it is a folder. On a disk, hidden names need a leading dot."""
    try:
        if access.is_remote(folder):
            prefix = folder.path.rstrip("/") + "/"
            listed = {(x["name"], x["type"] == "directory") for x in folder.fs.ls(prefix, detail=True)}
            found = {(name[len(prefix) :].strip("/"), below) for name, below in listed if name.startswith(prefix)}
            return [(name, below) for name, below in found if name and fnmatch.fnmatchcase(name, pattern)]
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if pattern.startswith(".") or not entry.name.startswith(".")]
    except access.ABSENT:
        return []
    except PermissionError:
        if access.is_remote(folder):
            raise
        if folder.name != "lost+found":
            unreadable.append(f"{folder}, which you may not read")
        return []
    matching = []
    for entry in (entry for entry in visible if fnmatch.fnmatchcase(entry.name, pattern)):
        if entry.is_dir() or entry.is_file():
            matching.append((entry.name, entry.is_dir()))
        elif not os.path.exists(entry.path):
            unreadable.append(f"{entry.path}, which is a broken link")
        else:
            note(f"{entry.path} is left out of a glob, as it is no plain file")
    return matching
