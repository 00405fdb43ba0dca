"""Reads a data set that TensorFlow Datasets has prepared: DATASET_PATH/NAME/VERSION, with a dataset_info.json."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from maxtext.configs.schema import Data, Split
from maxtext.data.readers import arrayrecord, paths, tf_example, tfrecord
from maxtext.data.readers.blocks import Block
from maxtext.data.readers.documents import Column, Document
from maxtext.data.readers.files import Unchanged, fetched, opened
from maxtext.errors import InputError
from maxtext.storage import access, hub
from maxtext.storage.paths import user_path


def blocks(config: Data, split: Split, column: Column, cache: Path) -> list[Block]:
    """Returns a block for each shard of a split."""
    key, name = config.files_key(split), getattr(config, f"{split}_split")
    folder = _folder(config.dataset_path, getattr(config, key), key)
    info = hub.read_json(folder / "dataset_info.json")
    try:
        lengths = {entry["name"]: list(map(int, entry["shardLengths"])) for entry in info["splits"]}
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder}/dataset_info.json does not list its splits' shardLengths ({error!r}).") from error
    if name not in lengths:
        raise InputError(f"{split}_split={name} is not a whole split of {folder}. Use one of {list(lengths)}.")
    kind, counts = info.get("fileFormat", "tfrecord"), lengths[name]
    ending = re.compile(rf".*-{re.escape(name)}\.{re.escape(str(kind))}-\d+-of-0*{len(counts)}")
    files = [path for path in access.children(folder) if ending.fullmatch(path.name)]
    if len(files) != len(counts) or kind not in ("tfrecord", "array_record"):
        raise InputError(
            f"{folder} has {len(files)} {kind} file(s) of the split {name}, and dataset_info.json lists {len(counts)}. "
            "All are needed, as tfrecord or array_record."
        )
    paths.report_empty([path for path, count in zip(files, counts, strict=True) if not count], "no document")
    if kind == "array_record":
        return [block for path in files for block in arrayrecord.blocks(path, column, cache)]
    shards = zip(fetched(Unchanged, files, access.is_remote(folder)), counts, strict=True)
    return [Block(count, file.stamp[0], partial(_documents, file, count, column)) for file, count in shards]


def _folder(root: str, name: str, key: str) -> Path:
    """Returns a data set's folder. A name without a version stands for its newest version."""
    folder = user_path(root) / name.replace(":", "/")
    if ":" not in name:
        versions = [path for path in access.children(folder) if re.fullmatch(r"\d+\.\d+\.\d+", path.name)]
        folder = max(versions, key=lambda path: [*map(int, path.name.split("."))], default=folder)
    if not access.is_file(folder / "dataset_info.json"):
        raise InputError(f"{folder} has no dataset_info.json. Check dataset_path, and {key}={name}.")
    return folder


def _documents(unchanged: Unchanged, count: int, column: Column) -> Iterator[Document]:
    unchanged.check()
    with opened(path := unchanged.path, "rb") as file:
        for _, record, where in tfrecord.records(path, file):
            yield column.unless_bad(tf_example.document, record, column, where)
            count -= 1
    if count:
        raise InputError(
            f"{path} has {abs(count)} records {'fewer' if count > 0 else 'more'} than dataset_info.json lists."
        )
