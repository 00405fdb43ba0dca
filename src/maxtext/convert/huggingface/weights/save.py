"""Copies a checkpoint's weights into safetensors files, a block at a time.

A stored chunk spans many layers, and a file holds whole layers. So each chunk is read once, and dealt out to the files.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from maxtext.checkpoint import checksums, manifest
from maxtext.checkpoint.arrays import Arrays, block_sides, blocks
from maxtext.checkpoint.conversion import Affine, conversions
from maxtext.checkpoint.restoring import weight_arrays, weights_prefix
from maxtext.convert.huggingface.families.catalogue import FAMILIES
from maxtext.convert.huggingface.families.tensors import MTP_COPIES, own_name
from maxtext.convert.huggingface.weights.placement import Place, places_of, plain_place
from maxtext.convert.huggingface.weights.shards import Shards
from maxtext.convert.huggingface.weights.write_config import Description
from maxtext.errors import InputError
from maxtext.specs.model import MTP, ModelSpec
from maxtext.specs.names import weight_names

Index = tuple[Any, ...]  # Slices.


def write(path: Path, ours: ModelSpec, theirs: Description, folder: Path, dtype: str, shard_bytes: int) -> Shards:
    """The weights of the step folder `path` that `restoring.restore_weights` gives, in their parametrisation."""
    arrays = Arrays(path, manifest.checksums(path))
    changes = conversions(ours, replace(theirs.spec, mtp_depth=ours.mtp_depth))
    model_type, names = theirs.fields["model_type"], weight_names(ours)
    family = FAMILIES[model_type]
    usual = tuple(f"layers.{stack}." for stack in family.usual(theirs.fields))
    grids = []
    for name, each in names.items():
        template = each.huggingface if name.startswith(usual) else own_name(each.huggingface, model_type)
        grids.append((name, places_of(name, template, ours, family, family.fused)))
    for number in ours.owners.get(MTP, ()) if family.mtp == "layers" else ():
        for table, tensor in MTP_COPIES.items():
            place = np.array(Place(f"model.layers.{number}.{tensor}"), object)
            grids.append((table if table in names else "embedding", place))
    return _copy(arrays, [each for each in grids if each[1].flat[0]], changes, folder, dtype, shard_bytes)


def write_plain(path: Path, folder: Path, dtype: str, shard_bytes: int) -> Shards:
    """The same under our own names, and as they are. It needs no model, and so no plug-in."""
    arrays = Arrays(path, manifest.checksums(path))
    names = weight_arrays(arrays)
    grids = [(name, plain_place(name)) for name in names]
    return _copy(arrays, grids, dict.fromkeys(names, Affine()), folder, dtype, shard_bytes)


def _copy(
    arrays: Arrays,
    grids: list[tuple[str, np.ndarray]],
    changes: dict[str, Affine],
    folder: Path,
    dtype: str,
    shard_bytes: int,
) -> Shards:
    """`grids` has the places of each weight. A place of None is left out."""
    prefix = weights_prefix(arrays)
    stores = {name: _open(arrays, prefix + name, grid) for name, grid in grids}
    shapes = {
        place.tensor: place.shape(stores[name].shape[grid.ndim :])
        for name, grid in grids
        for place in filter(None, grid.flat)
    }
    shards = Shards(
        folder, dict(sorted(shapes.items(), key=lambda item: _by_layer(item[0]))), np.dtype(dtype), shard_bytes
    )
    for name, grid in grids:
        total, store = 0, stores[name]
        for index in _blocks(grid, store, shard_bytes // 4):  # Reading and converting make copies.
            (block,) = arrays.read(store[index])
            total += checksums.of_block(block, [part.start for part in index], store.shape)
            _deal(shards, grid, store.shape, index, block, changes[name])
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


def _blocks(grid: np.ndarray, store: Any, budget: int) -> Iterator[Index]:
    """Of up to `budget` bytes, joined first along the axes that are contiguous in the files."""
    axes = [*range(grid.ndim), *grid.flat[0].ordered(tuple(range(grid.ndim, store.ndim)))]
    return blocks(store.shape, block_sides(store, budget // store.dtype.numpy_dtype.itemsize, axes))


def _deal(
    shards: Shards, grid: np.ndarray, shape: tuple[int, ...], index: Index, block: np.ndarray, change: Affine
) -> None:
    for at, place in np.ndenumerate(grid[(*index[: grid.ndim], ...)]):
        if not place:
            continue
        part = block[at] if change == Affine() else change(block[at].astype(np.float32, copy=False))
        with np.errstate(over="ignore"):
            part = part.astype(shards.dtype, copy=False)
        if shards.dtype == np.float16 and np.isinf(part).any():
            raise InputError(f"{place.tensor} has values beyond the range of float16. Use --dtype bfloat16 or float32.")
        shards.write(
            place.tensor, place.index(index[grid.ndim :], shape[grid.ndim :]), part.T if place.transposed else part
        )
