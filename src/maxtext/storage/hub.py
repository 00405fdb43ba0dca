"""Finds a model's files in a folder or a bucket, or on the Hugging Face hub for a name like hf://org/name."""

import re
from pathlib import Path
from typing import Any

from maxtext.errors import InputError, brief
from maxtext.storage import access, buckets
from maxtext.storage.paths import user_path
from maxtext.storage.text import parse_json, read_text

PREFIX = "hf://"
MAX_JSON_BYTES = 2**27  # The largest tokenizer files have a quarter of this.


def names_a_model(source: str) -> bool:
    """Returns whether `source` is a URL or an existing folder, as opposed to the name of a preset."""
    return "://" in source or access.is_folder(user_path(source))


def absolute(source: str) -> str:
    """Returns a model's name on the hub as it is, and its folder as an absolute path."""
    return source if source.startswith(PREFIX) else str(user_path(source).absolute())


def locate(source: str, name: str) -> Path | None:
    """Returns the model's file `name`, downloaded if necessary, or None if the model has no such file."""
    if not source.startswith(PREFIX):
        path = user_path(source) / name
        return buckets.local_copy(path) if access.is_file(path) else None
    return access.with_retries(f"Fetching {name} of {source}", lambda: _download(source, name))


def _download(source: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download  # Slow to import, and local models never need it.

    repository, _, revision = source.removeprefix(PREFIX).partition("@")
    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # The client passes on the errors of whichever HTTP library it uses.
        if isinstance(error, errors.LocalEntryNotFoundError):  # A mirror's 404 does not say what is missing.
            if _status(error.__cause__) == 404:
                return None
        elif isinstance(error, errors.EntryNotFoundError):
            return None
        if unanswered(error):
            raise ConnectionError(brief(error.__cause__ or error)) from error
        raise InputError(
            f"Cannot fetch {name} of {source}: {brief(error)} "
            "Check the name, set HF_TOKEN for a gated model, or give a local folder."
        ) from error


def unanswered(error: BaseException | None) -> bool:
    """Returns whether the hub was busy or unreachable. A refusal, or HF_HUB_OFFLINE, is not retryable."""
    kinds = {kind.__name__ for kind in type(error).__mro__}  # By name, as its releases use requests, httpx or httpx2.
    if error is None or "OfflineModeIsEnabled" in kinds:
        return False
    if status := _status(error):
        return status in (408, 429) or status >= 500
    return bool(kinds & {"ConnectionError", "Timeout", "TimeoutError", "TransportError"}) or unanswered(error.__cause__)


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def tokenizer_file(source: str, key: str = "tokenizer_path") -> tuple[Path, str]:
    """Returns the tokenizer.json that the value of `key` means, and the folder or hub name that holds it."""
    name = source
    if not source.startswith(PREFIX):
        local = user_path(source)
        if access.is_file(local):
            return local, str(local.parent)
        if re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", source) and not access.exists(local.parent):
            name = PREFIX + source  # MaxText's form of a hub id.
    if path := locate(name, "tokenizer.json"):
        return path, name
    raise InputError(f"{key}={source} has no tokenizer.json. Give that file or its folder. train_tokenizer makes one.")


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_JSON_BYTES, "a JSON file")
    try:
        content = parse_json(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {brief(error)}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object.")
    return content
