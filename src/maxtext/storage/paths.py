"""Turns a path that a user typed into a path object."""

import os
from pathlib import Path

from maxtext.storage import access, buckets


def user_path(text: str) -> Path:
    """Returns a bucket's path, or a local path in which ~ stands for the home folder."""
    return buckets.path(text) if "://" in text else Path(os.path.expanduser(text))


def resolve_parents(path: Path) -> Path:
    """Resolves any .. in a local path, as TensorStore does not accept it."""
    return path.resolve() if ".." in path.parts and not access.is_remote(path) else path
