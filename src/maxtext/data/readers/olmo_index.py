"""Reads MaxText's index of OLMo token files, which is a JSON list of them with their type and sizes."""

import os

from maxtext.configs.schema import Data
from maxtext.data.readers.token_files import TokenFiles
from maxtext.errors import InputError
from maxtext.storage import access, hub
from maxtext.storage.paths import user_path


def open_index(config: Data) -> TokenFiles:
    name = f"olmo_index_path={config.olmo_index_path}"
    index = hub.read_json(user_path(config.olmo_index_path))
    try:
        version, length, dtype = str(index["format_version"]), index["sequence_length"], index["dtype"]
        entries = [(_remapped(os.fspath(entry["path"]), config), entry["n_tokens"]) for entry in index["files"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{name} is not an index that MaxText wrote ({error!r}). Or use olmo_train_files.") from error
    if version != "1" or dtype not in ("uint8", "uint16", "uint32", "uint64"):
        raise InputError(f"{name} has format version {version} and type {dtype}. Version 1, unsigned, is read.")
    if length != config.max_target_length:
        raise InputError(f"{name} was built for sequences of {length} tokens. Set max_target_length={length}.")
    if config.olmo_token_dtype not in ("auto", dtype):
        raise InputError(f"{name} says that its files are {dtype}. Remove olmo_token_dtype.")

    # An index often lists its publisher's bucket, which is read only if a setting names a bucket too.
    buckets_named = "://" in config.olmo_index_path + config.olmo_path_remap_to
    for path, _ in entries:
        if not ((buckets_named or "://" not in path) and access.is_file(user_path(path))):
            raise InputError(
                f"{name} lists {path}, which is not a file here. "
                "olmo_path_remap_from and olmo_path_remap_to replace the start of its paths."
            )
    files = TokenFiles([user_path(path) for path, _ in entries], dtype, config)
    for (path, listed), found in zip(entries, files.counts, strict=True):
        if listed != found:
            raise InputError(f"{name} lists {listed} tokens for {path}, which has {found}. Copy it again.")
    return files


def _remapped(path: str, config: Data) -> str:
    old, new = config.olmo_path_remap_from, config.olmo_path_remap_to
    return new + path.removeprefix(old) if old and path.startswith(old) else path
