"""Expands a setting that lists data files."""

import glob
import os
from pathlib import Path
from typing import Any

from maxtext.configs import hub
from maxtext.configs.derived import Share, shares, weighed
from maxtext.configs.files import user_path
from maxtext.configs.schema import Data
from maxtext.errors import InputError, accessing, note


def expand(key: str, patterns: str, suffixes: tuple[str, ...] = ("",)) -> list[Path]:
    """Patterns are separated by commas and keep their order. The matches of each are sorted.

    A pattern is tried with each of `suffixes` in turn.
    """
    files: list[Path] = []
    with accessing(key):
        for pattern in [patterns] if os.path.isfile(patterns) else filter(None, map(str.strip, patterns.split(","))):
            matches = next(filter(None, (_matches(pattern + suffix) for suffix in suffixes)), None)
            if not matches:
                folder = user_path(pattern).is_dir()
                hint = f"For the files in that folder, write {pattern.rstrip('/')}/*." if folder else "Check the path."
                raise InputError(f"{key}: no file matches {pattern}. {hint}")
            files += matches
    if not files:
        raise InputError(f"{key} names no file. Give a path or a glob.")
    if repeats := len(files) - len(set(files)):
        note(f"{key} lists {repeats} file(s) more than once, and they are read as often")
    return files


def mixture(config: Data, split: Any) -> list[Share]:
    """The sources of a split. Held-out data has one, as all of it is scored."""
    key = config.files_key(split)
    if split == "train" and config.dataset_type == "grain" and config.grain_train_mixture_config_path:
        return _listed(user_path(config.grain_train_mixture_config_path))
    found = shares(key, getattr(config, key))
    if split == "eval" and len(found) > 1:
        note(f"the weights in {key} are without effect: all held-out data is scored once")
        return [Share(",".join(share.patterns for share in found), 1)]
    return found


def _listed(path: Path) -> list[Share]:
    try:
        pairs = [(str(source["path"]), str(source["weight"])) for source in hub.read_json(path).values()]
    except (KeyError, TypeError) as error:
        raise InputError(f'{path} must hold entries of the form "web": {{"path": "web/*", "weight": 0.7}}.') from error
    return weighed(str(path), pairs)


def _matches(pattern: str) -> list[Path]:
    path: Any = user_path(pattern)
    if path.is_file():
        return [path]
    if "://" not in pattern:
        return [Path(name) for name in sorted(filter(os.path.isfile, glob.glob(str(path), recursive=True)))]
    found = path.fs.glob(path.path, detail=True)
    return [user_path(f"{path.protocol}://{name}") for name in sorted(found) if found[name]["type"] == "file"]
