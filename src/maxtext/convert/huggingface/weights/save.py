"""Copies a checkpoint's weights into safetensors files, a block at a time.

A stored chunk spans many layers, and a file holds whole layers. So each chunk is read once, and split among the files.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from maxtext.checkpoint import manifest
from maxtext.checkpoint.arrays import Arrays, block_lengths
from maxtext.checkpoint.restoring import weight_arrays, weights_prefix
from maxtext.checkpoint.weight_reader import Index, WeightReader
from maxtext.convert.huggingface.config_json import Description
from maxtext.convert.huggingface.families.catalogue import FAMILIES
from maxtext.convert.huggingface.families.mapping import listed_as
from maxtext.convert.huggingface.families.tensors import MTP_COPIES, own_name
from maxtext.convert.huggingface.weights.placement import TensorLocation, locations_of, plain_location
from maxtext.convert.huggingface.weights.row_parts import overlaps, part_name, part_rows
from maxtext.convert.huggingface.weights.writer import Shards
from maxtext.errors import InputError
from maxtext.specs.conversion import Affine, conversions
from maxtext.specs.model import MTP, ModelSpec
from maxtext.specs.names import EXPERT_IDS, weight_names


def write(
    path: Path, ours: ModelSpec, theirs: Description, folder: Path, dtype: str, shard_bytes: int, merges: bool = True
) -> Shards:
    """Writes the weights that `restore_weights` gives for the step folder `path`, in the class's parametrisation.

    Unless it `merges` them, LoRA adapters are left out.
    """
    arrays = Arrays(path, manifest.checksums(path))
    changes = conversions(ours, replace(theirs.spec, mtp_depth=ours.mtp_depth))
    family, names = FAMILIES[theirs.fields["model_type"]], weight_names(ours)
    grids = list(exported_locations(ours, theirs).items())
    for number in ours.owners.get(MTP, ()) if family.mtp == "layers" else ():
        for table, tensor in MTP_COPIES.items():
            location = np.array(TensorLocation(f"model.layers.{number}.{tensor}"), object)
            grids.append((table if table in names else "embedding", location))
    grids, fields = [(name, grid) for name, grid in grids if grid.flat[0]], family.defaults | theirs.fields
    parts = {name: fields[field] for name in names if (field := family.row_parts.get(listed_as(name)))}
    return _copy(arrays, grids, changes, folder, dtype, shard_bytes, parts, family.constants(ours), merges)


def exported_locations(ours: ModelSpec, theirs: Description) -> dict[str, np.ndarray]:
    """Returns the locations of each of our weights in the files of the class."""
    model_type = theirs.fields["model_type"]
    family, grids = FAMILIES[model_type], {}
    usual = tuple(f"layers.{stack}." for stack in family.default_named_stacks(theirs.fields))
    for name, aliases in weight_names(ours).items():
        template = aliases.huggingface if name.startswith(usual) else own_name(aliases.huggingface, model_type)
        grids[name] = locations_of(name, family.listed_tensor(name) or template, ours, family, family.fused)
    return grids


def write_plain(path: Path, folder: Path, dtype: str, shard_bytes: int, merges: bool = True) -> Shards:
    """Writes a step's weights unchanged, under our own names. It needs no model, and so no plug-in."""
    arrays = Arrays(path, manifest.checksums(path))
    names = weight_arrays(arrays)
    grids = [(name, plain_location(name)) for name in names]
    return _copy(arrays, grids, dict.fromkeys(names, Affine()), folder, dtype, shard_bytes, {}, {}, merges)


def _copy(
    arrays: Arrays,
    grids: list[tuple[str, np.ndarray]],
    changes: dict[str, Affine],
    folder: Path,
    dtype: str,
    shard_bytes: int,
    parts: Mapping[str, int],
    constants: Mapping[str, Sequence[int]],
    merges: bool,
) -> Shards:
    """Copies each weight to its locations in `grids`, and verifies its checksum. A location of None is left out.

    `parts` has the number of tensors for each table whose rows are divided. `constants` are written as they are.
    """
    prefix = weights_prefix(arrays)
    stores = {name: _open(arrays, prefix + name, grid) for name, grid in grids}
    shapes = {name: (len(values),) for name, values in constants.items()} | {
        location.tensor: location.shape(shape[grid.ndim :])
        for name, whole in grids
        for grid, shape in _divided(whole, stores[name].shape, parts.get(name))
        for location in filter(None, grid.flat)
    }
    shapes = dict(sorted(shapes.items(), key=lambda item: _by_layer(item[0])))
    tables = (location for name, grid in grids if name == EXPERT_IDS for location in filter(None, grid.flat))
    integers = {*constants, *(location.tensor for location in tables)}
    shards = Shards(folder, shapes, np.dtype(dtype), shard_bytes, integers)
    for name, values in constants.items():
        shards.write(name, slice(None), np.array(values, np.int64))
    for name, grid in grids:
        store, reader = stores[name], WeightReader(arrays, prefix + name, merges)
        lengths = _block_lengths(grid, store, shard_bytes // 4)  # Reading and converting make copies.
        for index, block in reader.blocks(lengths):
            if name in parts:
                _write_parts(shards, _divided(grid, store.shape, parts[name]), index, block, changes[name])
            else:
                _write_block(shards, grid, store.shape, index, block, changes[name])
            del block
    shards.sync()
    return shards


def _open(arrays: Arrays, name: str, grid: np.ndarray) -> Any:
    store = arrays.open(name) if name in arrays.names else None
    if store is None or store.shape[: grid.ndim] != grid.shape:
        raise InputError(f"{arrays.path} lacks the array {name} of its model, so it is damaged. Use another step.")
    return store


def _by_layer(tensor: str) -> list[str]:
    return [part.zfill(9) for part in re.split(r"(\d+)", tensor)]


def _block_lengths(grid: np.ndarray, store: Any, budget: int) -> list[int]:
    """Returns the shape of a block of up to `budget` bytes, grown first along the axes contiguous in the files."""
    axes = [*range(grid.ndim), *grid.flat[0].ordered(tuple(range(grid.ndim, store.ndim)))]
    return block_lengths(store, budget // store.dtype.numpy_dtype.itemsize, axes)


def _divided(grid: np.ndarray, shape: tuple[int, ...], parts: int | None) -> list[tuple[np.ndarray, tuple[int, ...]]]:
    """Returns the locations and the shape of each part of a stacked table's rows, or those of the whole weight."""
    if parts is None:
        return [(grid, shape)]
    renamed = np.vectorize(lambda whole, number: whole and TensorLocation(part_name(whole.tensor, number)), [object])
    *stacked, rows, columns = shape
    return [(renamed(grid, number), (*stacked, own, columns)) for number, own in enumerate(part_rows(rows, parts))]


def _write_parts(
    shards: Shards, parts: list[tuple[np.ndarray, tuple[int, ...]]], index: Index, block: np.ndarray, change: Affine
) -> None:
    """Writes one block of a stacked table to those of its parts that have some of the block's rows."""
    *stacked, rows, columns = index
    for number, in_part, in_block in overlaps([shape[-2] for _, shape in parts], rows):
        _write_block(shards, *parts[number], (*stacked, in_part, columns), block[..., in_block, :], change)


def _write_block(
    shards: Shards, grid: np.ndarray, shape: tuple[int, ...], index: Index, block: np.ndarray, change: Affine
) -> None:
    """Converts one block of a stacked weight, and writes each of its matrices or vectors to its tensor."""
    stacked: Any = (*index[: grid.ndim], ...)
    for at, location in np.ndenumerate(grid[stacked]):
        if not location:
            continue
        part = block[at] if change == Affine() else change(block[at].astype(np.float32, copy=False))
        dtype = shards.dtypes[location.tensor]
        with np.errstate(over="ignore"):
            part = (part.round() if dtype.kind == "i" else part).astype(dtype, copy=False)
        if dtype == np.float16 and np.isinf(part).any():
            raise InputError(
                f"{location.tensor} has values beyond the range of float16. Use --dtype bfloat16 or float32."
            )
        shards.write(
            location.tensor,
            location.index(index[grid.ndim :], shape[grid.ndim :]),
            part.T if location.transposed else part,
        )
