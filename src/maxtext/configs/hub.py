"""Finds the files of a model: in a local folder, or on the Hugging Face hub for a name of the form hf://org/name."""

import json
from pathlib import Path
from typing import Any

from maxtext.configs.files import user_path
from maxtext.errors import InputError, accessing, brief

PREFIX = "hf://"


def names_a_model(source: str) -> bool:
    return source.startswith(PREFIX) or user_path(source).is_dir()


def locate(source: str, name: str) -> Path | None:
    """The file `name` of the model, downloaded if need be, or None if the model has no such file."""
    if not source.startswith(PREFIX):
        path = user_path(source) / name
        with accessing(brief(source)):
            return path if path.is_file() else None

    from huggingface_hub import errors, hf_hub_download  # Slow to import, and local models never need it.

    repository, _, revision = source.removeprefix(PREFIX).partition("@")
    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # The client passes on the errors of whichever HTTP library it uses.
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        raise InputError(
            f"Cannot fetch {name} of {source}: {brief(error)} "
            "Check the name, set HF_TOKEN for a gated model, or give a local folder."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    with accessing(path):
        text = path.read_text(encoding="utf-8-sig")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {brief(error)}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object.")
    return content
