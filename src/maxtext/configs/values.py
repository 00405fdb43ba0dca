"""Turns the text of a setting into the type that the schema asks for."""

import json
import re
from typing import Any

from maxtext.configs.fields import VERBATIM, parsed
from maxtext.configs.files import MAX_BYTES, Setting, Settings
from maxtext.configs.schema import Config
from maxtext.errors import InputError, suggestion

MAX_REFERENCE_DEPTH = 32


def interpolate(settings: Settings, only: str | None = None) -> Settings:
    """Replaces each ${other_key} by that key's value, in all settings or `only` in one."""
    expanded: dict[str, Any] = {}  # Each key once, however often it is referred to.
    depths: dict[str, int] = {}

    def expand(key: str, parents: tuple[str, ...] = ()) -> Any:
        if len(parents) + depths.setdefault(key, 0) > MAX_REFERENCE_DEPTH:
            raise InputError(
                f"{parents[-1]} ({settings[parents[-1]].origin}) has ${{key}} references more than "
                f"{MAX_REFERENCE_DEPTH} deep, the limit. Write some values out."
            )
        value, origin = settings[key]
        if key in VERBATIM or not isinstance(value, str):
            return value
        inserted = 0

        def lookup(match: re.Match[str]) -> str:
            nonlocal inserted
            other = match[1]
            if other not in settings:
                raise InputError(f"{key} ({origin}) refers to ${{{other}}}, not a key.{suggestion(other, settings)}")
            if other in (key, *parents):
                raise InputError(f"{key} ({origin}) refers back to itself through ${{{other}}}. Give it a value.")
            text = str(expand(other, (key, *parents)))
            depths[key], inserted = max(depths[key], depths[other] + 1), inserted + len(text)
            if inserted > MAX_BYTES:
                raise InputError(
                    f"The ${{key}} references of {key} ({origin}) stand for over {MAX_BYTES:,} characters, the limit. "
                    "Use fewer."
                )
            return text

        if key not in expanded:
            expanded[key] = re.sub(r"\$\{([^{}]*)\}", lookup, value)
        return expanded[key]

    return {key: setting._replace(value=expand(key)) for key, setting in settings.items() if only in (None, key)}


def unquote(key: str, text: str) -> str:
    """Strips the quotes that scripts put around a whole value, as in key='""'."""
    quoted = key not in VERBATIM and len(text) >= 2 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if quoted else text


def as_argument(key: str, value: Any) -> str:
    """Returns the command-line argument that sets a key to a value."""
    if isinstance(value, bool | list | tuple):
        value = json.dumps(value, separators=(",", ":"))
    return f"{key}={'auto' if value is None else value}"


def typed(key: str, setting: Setting) -> Any:
    """Returns the value of a setting in the type of its key."""
    return parsed(Config, key, setting)
