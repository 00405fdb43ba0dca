"""Expands a setting that lists data files."""

import glob
import os
from pathlib import Path

from maxtext.configs.files import user_path
from maxtext.errors import InputError, accessing, brief


def expand(key: str, patterns: str) -> list[Path]:
    """Patterns are separated by commas and keep their order. The matches of each are sorted."""
    if "://" in patterns:
        raise InputError(f"{key}={brief(patterns)}: only local files are read. Mount the bucket, and give that path.")
    if ";" in patterns:
        raise InputError(f"{key}={brief(patterns)}: weighted mixtures are not supported. Separate files by commas.")
    files: list[Path] = []
    with accessing(key):
        for pattern in [patterns] if os.path.isfile(patterns) else filter(None, map(str.strip, patterns.split(","))):
            path = str(user_path(pattern))
            matches = (
                [path] if os.path.isfile(path) else sorted(filter(os.path.isfile, glob.glob(path, recursive=True)))
            )
            if not matches:
                hint = f"For the files in that folder, write {Path(pattern) / '*'}." if Path(path).is_dir() else ""
                raise InputError(f"{key}: no file matches {pattern}. {hint or 'Check the path.'}")
            files += map(Path, matches)
    if not files:
        raise InputError(f"{key} names no file. Give a path or a glob.")
    return files
