"""Reads text files and parses JSON, with limits on size and nesting."""

import json
from functools import cache, partial
from pathlib import Path
from typing import Any

from maxtext.errors import InputError, accessing, brief
from maxtext.storage import buckets

MAX_TEXT_BYTES = 2**20
MAX_JSON_DEPTH = 100


class RepeatedKey(ValueError):
    """Reports a key that a JSON object has twice. The standard parser silently keeps the last value."""


def unique_keys(pairs: list[tuple[str, Any]], only: str | None = None) -> dict[str, Any]:
    """Builds a JSON object and refuses a repeated key, or just the key `only`. Equal scalars may repeat."""
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            same = value is found[key] or (not isinstance(value, dict | list) and value == found[key])
            if not same and only in (None, key):
                raise RepeatedKey(f"{brief(key, 80)!r} is given twice; keep or rename one")
    return found


@cache
def _decoder(only: str | None) -> json.JSONDecoder:
    return json.JSONDecoder(object_pairs_hook=partial(unique_keys, only=only))


def parse_json(text: str, only: str | None = None) -> Any:
    """Parses JSON, and raises ValueError for bad syntax, a repeated key or nesting past the limit.

    A caller that reads a single key names it as `only`, and other keys may then repeat.
    """
    try:
        content = _decoder(only).decode(text)
        level = [content]
        for _ in range(MAX_JSON_DEPTH + 1):
            containers = [item for item in level if isinstance(item, dict | list)]
            if not containers:
                return content
            level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} deep, the limit")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES, kind: str = "a config file") -> str:
    """Returns the text of a UTF-8 file of at most `limit` bytes. `kind` describes the file in the error."""
    if len(content := buckets.head(path, limit + 1)) > limit:
        raise InputError(f"{path} is larger than {limit >> 20} MiB, the limit for {kind}.")
    with accessing(path):
        return content.decode("utf-8-sig")
