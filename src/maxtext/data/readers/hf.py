"""Reads a Hugging Face data set. Parquet files are read in place, and the datasets library prepares any other kind."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from maxtext.configs.schema import Data, Split
from maxtext.data import held_out
from maxtext.data.readers import paths
from maxtext.data.readers.blocks import Block
from maxtext.data.readers.documents import Column, Document
from maxtext.data.readers.values import from_arrow
from maxtext.errors import CommandError, InputError, brief, is_retryable, optional
from maxtext.storage import access, hub
from maxtext.storage.paths import user_path

JSON_ON_DISK = re.compile(r"/.*\.jsonl?(\.(gz|zst|xz|bz2))?")
SPLIT_KEYS = {"train": "train_split", "eval": "hf_eval_split"}


def resolve(
    config: Data,
    split: Split,
    patterns: str,
    column: Column,
    cache: Path,
    wanted: Callable[[Sequence[Path]], Sequence[int]],
) -> tuple[str, list[Path]] | Block:
    """Returns a file format with the files to read in it, or else the prepared rows. `wanted` picks files by index."""
    key, name = config.files_key(split), getattr(config, SPLIT_KEYS[split])
    builder = config.hf_path in ("parquet", "json", "csv", "text", "arrow")
    files = paths.expand(key, patterns, repeat=config.read_repeated_files, folders=True) if builder and patterns else []
    files = [files[n] for n in wanted(files)]
    # The library would make tables of conversations, which reorders and retypes their JSON.
    as_jsonl = config.hf_path == "json" and (column.normalizes or all(x.suffix.lower() != ".json" for x in files))
    if files and (as_jsonl or config.hf_path == "parquet"):
        _check_not_sliced(config, split)
        return "jsonl" if as_jsonl else "parquet", files

    datasets = optional("datasets", "hf", f"hf_path={config.hf_path}")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report each use, of local files too.
    given = [*map(str, files)] or [*filter(None, map(str.strip, patterns.split(",")))]
    name = (name or "train") if given else name
    path = os.path.expanduser(config.hf_path)

    def load() -> tuple[str, list[Path]] | Block:
        if any(access.is_file(Path(path, file)) for file in ("dataset_dict.json", "state.json") if "://" not in path):
            return _rows(_saved_split(config, split, datasets.load_from_disk(path)), column, config.hf_path)
        chosen = {name.partition("[")[0]: given} if given else None
        options = {"data_dir": config.hf_data_dir or None, "data_files": chosen, "cache_dir": str(cache / "datasets")}
        found = datasets.load_dataset_builder(path, config.hf_name or None, **options)
        if split == "train" and config.hf_eval_files and not files:
            _check_held_out(
                config,
                found,
                lambda files: datasets.load_dataset_builder(
                    path, config.hf_name or None, **options | {"data_files": files}
                ),
            )
        if found.name == "parquet" and name in found.config.data_files:
            return "parquet", [user_path(file) for file in found.config.data_files[name]]
        if found.name == "json" and column.normalizes and not found.config.field:
            own = [*map(str, found.config.data_files.get(name, ()))]
            if own and all(JSON_ON_DISK.fullmatch(file) for file in own):
                return "jsonl", [*map(user_path, own)]
        found.download_and_prepare()
        return _rows(found.as_dataset(name), column, config.hf_path)

    def attempt() -> tuple[str, list[Path]] | Block:
        try:
            return load()
        except CommandError:
            raise
        except Exception as error:  # The library passes on whatever its readers and its HTTP client raise.
            reason = brief(error.__cause__ or error)
            offline = datasets.config.HF_HUB_OFFLINE and isinstance(error, ConnectionError)
            if not offline and (hub.unanswered(error) or is_retryable(error)):
                raise ConnectionError(reason) from error
            raise InputError(
                f"hf_path={config.hf_path}, split {name}, cannot be loaded: {reason} "
                "Check the hf_ keys and the split, and set HF_TOKEN for a gated data set."
            ) from error

    return access.with_retries(f"hf_path={config.hf_path}", attempt)


def _check_not_sliced(config: Data, split: Split) -> None:
    """Refuses a split such as train[:90%] for data that is read whole."""
    if "[" in (name := getattr(config, key := SPLIT_KEYS[split])):
        raise InputError(
            f"{key}={name} takes a slice, and hf_path={config.hf_path} is read whole. Remove the slice. "
            "eval_fraction holds out a share of the documents, and eval_steps limits what is scored."
        )


def _saved_split(config: Data, split: Split, saved: Any) -> Any:
    """Returns a split of what `save_to_disk` wrote, which is a dict of splits or a single one."""
    if getattr(config, key := config.files_key(split)):
        raise InputError(f"{key} cannot choose among the files of the saved data set {config.hf_path}. Remove it.")
    _check_not_sliced(config, split)
    if isinstance(saved, dict):
        return saved[getattr(config, SPLIT_KEYS[split])]
    if split == "train" and config.eval_interval > 0 and config.hf_eval_split and not config.train_on_eval_files:
        raise InputError(
            f"hf_path={config.hf_path} has a single split, so hf_eval_split={config.hf_eval_split} is not held out. "
            f"Save a DatasetDict, or use eval_fraction in its place. {held_out.ALLOW}."
        )
    return saved


def _check_held_out(config: Data, training: Any, builder_of: Callable[[list[str]], Any]) -> None:
    """Refuses hf_eval_files among the training files, where the datasets library resolves both patterns."""
    trained = (training.config.data_files or {}).get(config.train_split.partition("[")[0], ())
    scored = builder_of([*filter(None, map(str.strip, config.hf_eval_files.split(",")))]).config.data_files["train"]
    if (both := sorted({*trained} & {*scored})) and not config.train_on_eval_files:
        raise InputError(
            f"hf_eval_files has {paths.some(both)} of the training data. Leave those out of hf_train_files, "
            "or set train_on_eval_files=true."
        )


def _rows(dataset: Any, column: Column, name: str) -> Block:
    only = dataset.select_columns(column.fields(dataset.column_names, f"hf_path={name}"))

    tables = only.with_format("arrow") if column.normalizes else None

    def document(index: int, where: str) -> Document:
        if tables is None:
            return column.of(only[index], where)
        row = tables[index]
        return column.of({field: from_arrow(row[field][0]) for field in row.column_names}, where)

    def item(index: int) -> Document:
        return column.unless_bad(document, index, f"hf_path={name}, row {index + 1},")

    return Block(len(only), only.data.nbytes, lambda: map(item, range(len(only))), item)
