"""Lays out safetensors files in advance, so that the parts of their tensors can be written in any order."""

import json
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CODES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "int64": "I64"}
INDEX = "model.safetensors.index.json"


class Slot(NamedTuple):
    """The file, byte offset, shape and type of one tensor."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Shards:
    """The safetensors files of an export, allocated in advance."""

    def __init__(
        self,
        folder: Path,
        shapes: dict[str, tuple[int, ...]],
        dtype: np.dtype,
        limit: int,
        integers: Collection[str] = (),
    ) -> None:
        """Makes the files and their index. A file exceeds `limit` bytes of tensors only if it has just one.

        The tensors that `integers` names are int64, and all others have `dtype`.
        """
        self.shapes = shapes
        self.dtypes = {name: np.dtype("int64") if name in integers else dtype for name in shapes}
        self.sizes = {name: math.prod(shape) * self.dtypes[name].itemsize for name, shape in shapes.items()}
        self.slots: dict[str, Slot] = {}
        groups = _grouped(self.sizes, limit)
        self.count = len(groups)
        for number, names in enumerate(groups, start=1):
            self._create(folder / f"model-{number:05}-of-{self.count:05}.safetensors", names)
        files = {name: slot.file.name for name, slot in self.slots.items()}
        index = {"metadata": {"total_size": sum(self.sizes.values())}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def write(self, name: str, index: Any, values: np.ndarray) -> None:
        slot = self.slots[name]
        np.memmap(slot.file, slot.dtype, "r+", slot.offset, slot.shape)[index] = values

    def sync(self) -> None:
        """Flushes the files to the disk. A write that failed raises here."""
        for path in {slot.file for slot in self.slots.values()}:
            with path.open("r+b") as file:
                os.fsync(file.fileno())

    def _create(self, path: Path, names: list[str]) -> None:
        entries: dict[str, Any] = {}
        end = 0
        for name in sorted(names, key=lambda name: -self.dtypes[name].itemsize):  # Every tensor is then aligned.
            span = end, end + self.sizes[name]
            end += self.sizes[name]
            entries[name] = {"dtype": CODES[self.dtypes[name].name], "shape": self.shapes[name], "data_offsets": span}
        header = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        start = 8 + len(header)
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(start + end)
            if hasattr(os, "posix_fallocate"):  # A full disk is then an error now, and not a signal later.
                os.posix_fallocate(file.fileno(), 0, start + end)
        for name in names:
            offset = start + entries[name]["data_offsets"][0]
            self.slots[name] = Slot(path, offset, self.shapes[name], self.dtypes[name])


def _grouped(sizes: dict[str, int], limit: int) -> list[list[str]]:
    groups: list[list[str]] = []
    free_bytes = 0
    for name, size in sizes.items():
        if size > free_bytes:
            groups.append([])
            free_bytes = limit
        groups[-1].append(name)
        free_bytes -= size
    return groups
