"""Follows the recipes of a grown model's weights, a block at a time."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np

from maxtext import command
from maxtext.checkpoint import manifest
from maxtext.checkpoint.arrays import Arrays, block_lengths, blocks
from maxtext.checkpoint.restoring import weight_arrays
from maxtext.checkpoint.weight_reader import Index, WeightReader
from maxtext.checkpoint.weights_only import BLOCK_ELEMENTS, ArrayWriter, step_number, write_step
from maxtext.configs.schema import Config
from maxtext.convert.huggingface.weights import load
from maxtext.errors import InputError
from maxtext.specs.model import model_spec
from maxtext.storage.lease import Lease
from maxtext.tools.grow import settings
from maxtext.tools.grow.recipes import Recipe, shapes_of
from maxtext.tools.grow.source import Source

UNEVENNESS = 0.1  # The largest relative difference between an element of an expert and that of an uneven copy.
# Returns, for the name of a weight, the shape of its blocks and the blocks. Each has all of the weight's layers.
BlockReader = Callable[[str], tuple[list[int], Iterator[tuple[Index, np.ndarray]]]]


def write_grown(lease: Lease, source: Source, config: Config, recipes: Mapping[str, Recipe]) -> Path:
    """Writes the grown model's weights in float32 into the leased run, and returns the new step's folder."""
    if command.owns_process.is_set():  # JAX only draws random numbers here, and must not take a busy accelerator.
        jax.config.update("jax_platforms", "cpu")
    shapes = shapes_of(model_spec(source.config))
    read = _of_checkpoint(source.saved.path, shapes) if source.saved else _of_hugging_face(source, shapes)
    weights = {
        name: partial(_write_copies, recipe, read, shapes)
        if recipe.derivation.source
        else partial(_write_drawn, recipe, name, config.init_weights_seed)
        for name, recipe in recipes.items()
    }
    described = source.described | {"settings": source.described["settings"] | settings.changes(source.config, config)}
    step = step_number(source.saved.path) if source.saved else 0
    return write_step(lease, step, described, source.files, [source.name], weights)


def _write_copies(recipe: Recipe, read: BlockReader, shapes: Mapping[str, tuple[int, ...]], folder: Path) -> int:
    """Writes a weight that comes from one of the source's, and returns its checksum."""
    source, _, copies, axis, _ = recipe.derivation
    (lengths, parts), new_axis = read(source), len(recipe.shape) > len(shapes[source])
    if recipe.rows:
        lengths = [len(recipe.rows), *[1] * new_axis, *lengths[1:]]
    target = ArrayWriter(folder, recipe.shape, lengths)
    for index, block in parts:
        if not recipe.rows:
            target.write(index, block)
            continue
        at = [slice(0, len(recipe.rows)), *[slice(0, 1)] * new_axis, *index[1:]]
        layers = _scaled(recipe, at[0], block[list(recipe.rows)].reshape(_lengths(at)))
        for copy in range(copies):
            offset, own = copy * recipe.shape[axis] // copies, list(at)
            own[axis] = slice(at[axis].start + offset, at[axis].stop + offset)
            target.write(own, layers * _uneven_factors(recipe, at, copy) if any(recipe.uneven) else layers)
    return target.checksum


def _write_drawn(recipe: Recipe, name: str, seed: int, folder: Path) -> int:
    """Writes a weight that the source lacks, in blocks of whole matrices, and returns its checksum."""
    lengths = list(recipe.shape)
    for axis in range(len(lengths) - 2):
        lengths[axis] = 1 if math.prod(lengths) > BLOCK_ELEMENTS else lengths[axis]
    key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), zlib.crc32(name.encode()))
    target = ArrayWriter(folder, recipe.shape, lengths)
    for number, index in enumerate(blocks(recipe.shape, lengths)):
        drawn = recipe.init.draw(jax.random.fold_in(key, number), tuple(lengths))
        target.write(index, _scaled(recipe, index[0], np.asarray(drawn)))
    return target.checksum


def _scaled(recipe: Recipe, layers: slice, block: np.ndarray) -> np.ndarray:
    shape = (-1, *[1] * (block.ndim - 1))
    times, plus = (np.array(each[layers], np.float32).reshape(shape) for each in (recipe.times, recipe.plus))
    return block.astype(np.float32, copy=False) * times + plus


def _uneven_factors(recipe: Recipe, index: Sequence[slice], copy: int) -> np.ndarray:
    """Returns one copy's factor for each element of a block. Over the copies, an element's factors average 1."""
    rows, columns = (np.arange(part.start, part.stop) for part in index[-2:])
    copies, by_layer = recipe.derivation.copies, np.reshape(recipe.uneven, (-1, *[1] * (len(index) - 1)))
    phases = (rows[:, None] + columns + copy) % copies
    return (1 + UNEVENNESS * by_layer * np.cos(2 * np.pi * phases / copies)).astype(np.float32)


def _lengths(index: Sequence[slice]) -> list[int]:
    return [part.stop - part.start for part in index]


def _of_checkpoint(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> BlockReader:
    """Returns a reader of the weights that `export` would take, which verifies each after its last block."""
    arrays = Arrays(path, manifest.checksums(path))
    names = weight_arrays(arrays)
    stores = {name: arrays.open(full) for name, full in names.items()}
    for name in sorted(stores.keys() | shapes.keys()):
        if name not in stores or stores[name].shape != shapes.get(name):
            raise InputError(f"The array {name} of {path} does not suit its settings. Use another step.")

    def read(name: str) -> tuple[list[int], Iterator[tuple[Index, np.ndarray]]]:
        store, stacked = stores[name], name.startswith("layers.")
        chunks_deep = -(-store.shape[0] // block_lengths(store, 1, ())[0]) if stacked else 1
        lengths = block_lengths(store, BLOCK_ELEMENTS // chunks_deep, range(stacked, store.ndim))
        lengths[0] = store.shape[0] if stacked else lengths[0]
        return lengths, WeightReader(arrays, names[name]).blocks(lengths)

    return read


def _of_hugging_face(source: Source, shapes: Mapping[str, tuple[int, ...]]) -> BlockReader:
    """Returns a reader of a Hugging Face model's weights, in blocks that are about square."""
    spec = model_spec(source.config)
    readers = load.readers(source.name, spec, spec, {x: jax.ShapeDtypeStruct(shapes[x], np.float32) for x in shapes})

    def read(name: str) -> tuple[list[int], Iterator[tuple[Index, np.ndarray]]]:
        shape, first = shapes[name], int(name.startswith("layers."))
        matrix = range(max(first, len(shape) - 2), len(shape))
        lengths = [1 if first <= axis < matrix[0] else size for axis, size in enumerate(shape)]
        while math.prod(lengths) > BLOCK_ELEMENTS and lengths[axis := max(matrix, key=lengths.__getitem__)] > 1:
            lengths[axis] = -(-lengths[axis] // 2)
        return lengths, ((index, readers[name](index)) for index in blocks(shape, lengths))

    return read
