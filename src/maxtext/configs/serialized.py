"""Serializes a job's overrides, so that they reach its pod unchanged.

XPK pastes the command into YAML unescaped, Kubernetes expands $(NAME) in it, and bash then parses it. So only words
that mean nothing to all three travel as they are. The rest, with the settings of the user's files, travel encoded.
So do plug-ins' files, as a map from a name to its text in place of the path.
"""

import atexit
import base64
import json
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from maxtext.errors import InputError
from maxtext.storage.text import parse_json

FLAG = "--settings="
PLAIN = re.compile(r"[\w.]+=[\w./:,+@%=-]*\w", re.ASCII)
MAX_CHARACTERS = 2**15  # On GPU nodes the command stands in the manifest twice, and Linux limits an argument.


def pack(settings: Mapping[str, object]) -> list[str]:
    """Returns command-line words for the settings: key=value where that is safe, and one encoded word for the rest."""
    plain = {
        key: value for key, value in settings.items() if isinstance(value, str) and PLAIN.fullmatch(f"{key}={value}")
    }
    words = [f"{key}={value}" for key, value in plain.items()]
    if others := {key: value for key, value in settings.items() if key not in plain}:
        words.append(FLAG + base64.urlsafe_b64encode(json.dumps(others).encode()).decode())
    if sum(map(len, words)) > MAX_CHARACTERS:
        raise InputError(
            f"The settings take over {MAX_CHARACTERS} characters, the limit. Use globs, or a file in a bucket. "
            "A large plug-in can be in a bucket too, or installed in the image."
        )
    return words


def unpack(words: Sequence[str]) -> tuple[list[str], dict[str, object]]:
    """Splits a command line into its ordinary words and the decoded settings."""
    settings: dict[str, Any] = {}
    for word in (word for word in words if word.startswith(FLAG)):
        try:
            settings |= dict(parse_json(base64.urlsafe_b64decode(word.removeprefix(FLAG)).decode()))
            if isinstance(plugins := settings.get("plugins"), list):
                settings["plugins"] = [_write_plugin(**each) if isinstance(each, dict) else each for each in plugins]
        except (ValueError, TypeError) as error:
            raise InputError(f"{FLAG} is damaged. The launch command writes it.") from error
    return [word for word in words if not word.startswith(FLAG)], settings


def _write_plugin(name: str, text: str) -> str:
    """Writes a serialized plug-in to a file that lasts as long as the process, and returns its path."""
    folder = tempfile.mkdtemp(prefix="maxtext-plugin-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (path := Path(folder, Path(name).name)).write_text(text, encoding="utf-8")
    return str(path)
