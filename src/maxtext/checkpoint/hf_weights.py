"""Copies a checkpoint's weights into safetensors files, a block at a time.

A stored chunk spans many layers, and a file holds whole layers. So each chunk is read once, and dealt out to the files.
"""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from maxtext.checkpoint import checksums, manifest
from maxtext.checkpoint.arrays import Arrays
from maxtext.checkpoint.conversion import Affine, conversions
from maxtext.checkpoint.hf import tensor_grid, their_order
from maxtext.checkpoint.hf_config import Description
from maxtext.checkpoint.restoring import weights_prefix
from maxtext.checkpoint.shards import Shards
from maxtext.errors import InputError
from maxtext.families.tensors import own_name
from maxtext.specs.model import ModelSpec
from maxtext.specs.names import weight_names

Index = tuple[Any, ...]  # Slices.


def write(path: Path, ours: ModelSpec, theirs: Description, folder: Path, dtype: str, shard_bytes: int) -> Shards:
    """The weights of the step folder `path` that `store.restore_weights` gives, in their parametrisation."""
    arrays, changes = Arrays(path, manifest.checksums(path)), conversions(ours, theirs.spec)
    prefix, family = weights_prefix(arrays), theirs.fields["model_type"]
    grids = {name: tensor_grid(name, own_name(x.huggingface, family), ours) for name, x in weight_names(ours).items()}
    stores = {name: _open(arrays, prefix + name, grid) for name, grid in grids.items()}
    shapes = {
        str(tensor): their_order(name, stores[name].shape[grid.ndim :])
        for name, grid in grids.items()
        for tensor in grid.flat
    }
    shards = Shards(
        folder, dict(sorted(shapes.items(), key=lambda item: _by_layer(item[0]))), np.dtype(dtype), shard_bytes
    )
    for name, store in stores.items():
        total = 0
        for index in _blocks(name, store, grids[name].ndim, shard_bytes // 4):  # Reading and converting make copies.
            (block,) = arrays.read(store[index])
            total += checksums.of_block(block, [part.start for part in index], store.shape)
            _deal(shards, name, grids[name], index, block, changes[name])
            del block
        arrays.verify(prefix + name, total % checksums.MODULUS)
    shards.sync()
    return shards


def _open(arrays: Arrays, name: str, grid: np.ndarray) -> Any:
    store = arrays.open(name) if name in arrays.names else None
    if store is None or store.shape[: grid.ndim] != grid.shape:
        raise InputError(f"{arrays.path} lacks the array {name} of its model, so it is damaged. Use another step.")
    return store


def _by_layer(tensor: str) -> list[str]:
    return [part.zfill(9) for part in re.split(r"(\d+)", tensor)]


def _blocks(name: str, store: Any, stacked: int, budget: int) -> Iterator[Index]:
    """Whole chunks, joined up to `budget` bytes: first along the axes that are contiguous in the files."""
    sides = list(store.chunk_layout.read_chunk.shape)
    for axis in reversed([*range(stacked), *their_order(name, tuple(range(stacked, store.ndim)))]):
        times = max(budget // (math.prod(sides) * store.dtype.numpy_dtype.itemsize), 1)
        sides[axis] = min(sides[axis] * times, store.shape[axis])
    cuts = (
        [slice(start, min(start + side, size)) for start in range(0, size, side)]
        for side, size in zip(sides, store.shape, strict=True)
    )
    return itertools.product(*cuts)


def _deal(shards: Shards, name: str, grid: np.ndarray, index: Index, block: np.ndarray, change: Affine) -> None:
    for at, tensor in np.ndenumerate(grid[(*index[: grid.ndim], ...)]):
        part = block[at] if change == Affine() else change(block[at].astype(np.float32, copy=False))
        with np.errstate(over="ignore"):
            part = part.astype(shards.dtype, copy=False)
        if shards.dtype == np.float16 and np.isinf(part).any():
            raise InputError(f"{tensor} has values beyond the range of float16. Use --dtype bfloat16 or float32.")
        shards.write(tensor, their_order(name, index[grid.ndim :]), part.T if name.endswith("kernel") else part)
