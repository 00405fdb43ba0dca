"""Turns a path that a user typed into a path object."""

import os
from pathlib import Path

from maxtext.storage import access, buckets


def user_path(text: str) -> Path:
    """A path as typed: a bucket's, or a local one in which ~ is the home folder."""
    return buckets.path(text) if "://" in text else Path(os.path.expanduser(text))


def without_parents(path: Path) -> Path:
    """TensorStore takes no .. in a path."""
    return path.resolve() if ".." in path.parts and not access.is_remote(path) else path
