"""Reads a checkpoint's arrays onto any mesh, and verifies them there. Every host calls these at the same points."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from maxtext.checkpoint import adapters, checksums, manifest
from maxtext.checkpoint.arrays import Arrays
from maxtext.errors import InputError
from maxtext.parallel import broadcast
from maxtext.runtime import peers
from maxtext.specs.lora import is_adapter

AVERAGED = "eval_params."  # The weights to evaluate and export, where those are not the `params.`.
HISTORY = "history."  # Recent statistics, all 0 at first. A run can do without those that a checkpoint lacks.
OF_REPLICAS = "inner_state."  # These have a row for each of DiLoCo's replicas, whose number can change.
ARRAYS_AT_ONCE = 16


def by_name(tree: Any) -> dict[str, Any]:
    """Returns a tree's leaves by dotted name. Optimizer wrappers are left out, so they change no array's name."""
    leaves = jax.tree.leaves_with_path(tree)
    return {keystr(path, simple=True, separator=".").replace(".wrapped", ""): leaf for path, leaf in leaves}


def restore(path: Path, shapes: Any, prefix: str = "") -> Any:
    """Reads the step's arrays whose names start with `prefix`, in the dtypes and shardings of `shapes`."""
    wanted = {prefix + name: shape for name, shape in by_name(shapes).items()}
    with peers.synchronized_errors():
        source = Arrays(path, manifest.checksums(path))
        stores = _open_all(source)
        zeroed = _check_shapes(path, {name: x.shape for name, x in stores.items() if name.startswith(prefix)}, wanted)
    arrays = _read_as(source, stores, {name: shape for name, shape in wanted.items() if not name.startswith(zeroed)})
    leaves = [arrays[name] if name in arrays else jnp.zeros_like(x, device=x.sharding) for name, x in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def restore_named(path: Path, wanted: dict[str, Any]) -> dict[str, jax.Array]:
    """Reads some of a step's arrays by name, in the dtypes and shardings of `wanted`, which `fits` must accept."""
    with peers.synchronized_errors():
        source = Arrays(path, manifest.checksums(path))
        stores = _open_all(source)
    return _read_as(source, stores, wanted)


def restore_weights(path: Path, shapes: dict[str, Any]) -> dict[str, Any]:
    """Reads the weights to evaluate, export or start a new run from: the averaged ones, if the step has any.

    LoRA adapters that `shapes` has no place for are merged into their matrices.
    """
    with peers.synchronized_errors():
        prefix = weights_prefix(arrays := Arrays(path))
        to_merge = adapters.shapes_to_merge(arrays, prefix, shapes)
    return adapters.merged(restore(path, shapes | to_merge, prefix), shapes)


def weights_prefix(arrays: Arrays) -> str:
    return AVERAGED if any(name.startswith(AVERAGED) for name in arrays.names) else "params."


def weight_arrays(arrays: Arrays) -> dict[str, str]:
    """Returns the name of the stored array for each weight that `restore_weights` reads.

    LoRA adapters are not listed. `WeightReader` adds them to these arrays.
    """
    prefix, names = weights_prefix(arrays), (name for name in sorted(arrays.names) if not is_adapter(name))
    return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}


def stored_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    return {name: store.shape for name, store in _open_all(Arrays(path)).items()}


def fits(name: str, stored: tuple[int, ...] | None, needed: tuple[int, ...] | None) -> bool:
    """Returns whether a stored array can be read in a shape. None stands for an array that is absent."""
    if stored and needed and name.startswith(OF_REPLICAS):
        return stored[1:] == needed[1:]
    return stored == needed


def _open_all(source: Arrays) -> dict[str, Any]:
    names = sorted(source.names)
    with ThreadPoolExecutor(ARRAYS_AT_ONCE) as pool:
        return dict(zip(names, pool.map(source.open, names), strict=True))


def _check_shapes(path: Path, stored: dict[str, tuple[int, ...]], wanted: dict[str, Any]) -> tuple[str, ...]:
    """Refuses arrays of other shapes, and returns the prefixes of the histories that restart from zero."""
    needed = {name: shape.shape for name, shape in wanted.items()}
    differing = sorted(name for name in stored | needed if not fits(name, stored.get(name), needed.get(name)))
    for name in differing:
        if HISTORY not in name and (name in wanted or not name.startswith(AVERAGED)):
            has, needs = stored.get(name, "nothing"), needed.get(name, "nothing")
            raise InputError(
                f"{path} has {has} for the array {name}, where this run needs {needs}. Match its settings."
            )
    return tuple(name.partition(HISTORY)[0] + HISTORY for name in differing if name in wanted)


def _read_as(source: Arrays, stores: dict[str, Any], wanted: dict[str, Any]) -> dict[str, jax.Array]:
    """Reads arrays in the dtypes and shardings of `wanted`."""
    # An array is verified in the type in which it was saved. Those that change it go one by one, to bound the memory.
    arrays = {
        name: _read_replicas(source, name, stores[name], shape)
        for name, shape in wanted.items()
        if name.startswith(OF_REPLICAS) and stores[name].shape != shape.shape
    }
    others = [name for name in wanted if name not in arrays]
    same_dtype = [name for name in others if stores[name].dtype.numpy_dtype == wanted[name].dtype]
    for group in [same_dtype, *([name] for name in others if name not in same_dtype)]:
        placed = _read_verified(source, {name: (stores[name], wanted[name].sharding) for name in group})
        arrays |= {name: x if name in same_dtype else x.astype(wanted[name].dtype) for name, x in placed.items()}
    return arrays


def _read_verified(source: Arrays, targets: dict[str, tuple[Any, Any]]) -> dict[str, jax.Array]:
    """Reads arrays onto devices and verifies their checksums. `targets` has the store and sharding of each."""
    arrays = dict(zip(targets, _read_onto_devices(source, *targets.values()), strict=True))
    found = {name: checksums.on_devices(array) for name, array in arrays.items() if source.checksums}
    with peers.synchronized_errors():
        for name, sums in found.items():
            source.verify(name, *sums)
    return arrays


def _read_replicas(source: Arrays, name: str, store: Any, wanted: Any) -> jax.Array:
    """Reads an array for another number of DiLoCo's replicas. Replica i gets the row i, modulo the saved number.

    The checksum covers the rows that are dropped too. They pass over the devices in groups of the job's own size, so
    no device or host holds more than twice its share of the array.
    """
    saved, count = store.shape[0], wanted.shape[0]

    def rows_from(first: int) -> jax.Array:
        return _read_onto_devices(source, (store[np.arange(first, first + count) % saved], wanted.sharding))[0]

    kept = rows_from(0)
    if source.checksums:
        parts = [checksums.of_rows(rows_from(at) if at else kept, at, saved) for at in range(0, saved, count)]
        with peers.synchronized_errors():
            source.verify(name, *(sum(found) % checksums.MODULUS for found in zip(*parts, strict=True)))
    return kept if kept.dtype == wanted.dtype else kept.astype(wanted.dtype)


def _read_onto_devices(source: Arrays, *targets: tuple[Any, Any]) -> list[jax.Array]:
    """Reads arrays, each given by its store and its sharding, without verifying them."""
    with peers.synchronized_errors(), ThreadPoolExecutor(ARRAYS_AT_ONCE) as pool:
        arrays = list(pool.map(partial(_read_shards, source), targets))
    return [array if isinstance(array, jax.Array) else array() for array in arrays]


def _read_shards(source: Arrays, target: tuple[Any, Any]) -> Any:
    """Reads the shards of one array that this host's devices hold, each only once.

    If other hosts hold replicas, only the first replica reads. The result is then a function that broadcasts the
    shards, which every host must call.
    """
    store, sharding = target
    sharding = sharding or jax.device_put(0).sharding

    def read(indices: dict[Any, Any]) -> dict[Any, Any]:
        return dict(zip(indices, source.read(*(store[index] for index in indices.values())), strict=True))

    if over := broadcast.replica_axes(sharding):
        parts = read(broadcast.first_replicas(sharding, over, store.shape))
        return partial(broadcast.received, sharding, over, store.shape, store.dtype.numpy_dtype, parts)
    parts = read({repr(index): index for index in sharding.addressable_devices_indices_map(store.shape).values()})
    return jax.make_array_from_callback(store.shape, sharding, lambda index: parts[repr(index)])
