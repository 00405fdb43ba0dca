"""Reads one tree of a MaxText checkpoint: its weights, or one of Adam's moments. Each device reads only its part."""

from collections import Counter
from functools import partial
from typing import Any

import jax
import numpy as np

from maxtext.checkpoint.arrays import Arrays
from maxtext.configs.schema import Model
from maxtext.convert.maxtext import layout
from maxtext.errors import InputError, brief
from maxtext.specs.conversion import Affine

Index = tuple[slice, ...]
FIX = "Give the model_name and the sizes of the MaxText run"


class TreeReader:
    """Reads the arrays under one prefix of a MaxText checkpoint as our weights."""

    def __init__(self, arrays: Arrays, prefix: str, config: Model, shapes: dict[str, Any]) -> None:
        """Checks that the arrays under `prefix` are those of this model, whose weights have `shapes`."""
        self.arrays, self.prefix, self.config, self.shapes = arrays, prefix, config, shapes
        self.block = layout.BLOCKS[config.decoder_block.lower()]
        stored = {name.removeprefix(prefix) for name in arrays.names if name.startswith(prefix)}
        self.locations = layout.locations(config, scanned=any(name.startswith("decoder.layers.") for name in stored))
        self.scan_lengths = Counter(location.array for locations in self.locations.values() for location in locations)
        self._check_names(stored)
        self.stores = {name: arrays.open(prefix + name) for name in stored}
        self.scan_axis = self._scan_axis()
        for name, locations in self.locations.items():
            for location in locations:
                self._check_shape(name, location)

    @property
    def padding(self) -> int:
        """The number of rows with which MaxText padded the vocabulary. They are left out."""
        return self.stores[self.locations["embedding"][0].array].shape[0] - self.config.vocab_size

    def load(self, changes: dict[str, Affine]) -> dict[str, jax.Array]:
        """Returns each weight on its devices, with its change of parametrisation applied."""
        return {
            name: jax.make_array_from_callback(
                shape.shape, shape.sharding, partial(self._read_shard, name, changes[name])
            )
            for name, shape in self.shapes.items()
        }

    def _read_shard(self, name: str, change: Affine, index: Index) -> np.ndarray:
        shape = self.shapes[name]
        index = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape.shape, strict=True))
        part = np.empty([span.stop - span.start for span in index], shape.dtype)
        stacked = name.startswith("layers.")
        layers, within = (part, index[1:]) if stacked else (part[None], index)
        locations = self.locations[name][index[0]] if stacked else self.locations[name]
        # A scanned array's chunks span its layers, so those are read together.
        for array in dict.fromkeys(location.array for location in locations):
            rows = [row for row, location in enumerate(locations) if location.array == array]
            values = self._read(name, [locations[row] for row in rows], within)
            layers[rows] = values if change == Affine() else change(values.astype(np.float32, copy=False))
        return part

    def _read(self, name: str, locations: list[layout.ArrayLocation], index: Index) -> np.ndarray:
        """Reads consecutive layers of one array as [layer, ...], in our order of axes."""
        store, first = self.stores[locations[0].array], locations[0].scan_index
        if first is None:
            store = store[None]
        else:
            others = (axis for axis in range(store.ndim) if axis != self.scan_axis)
            store = store.transpose([self.scan_axis, *others])[first : first + len(locations)]
        axis, size = layout.heads_axis(name), self.config.head_dim
        if axis is None:
            return self._fetch(store.transpose([0, 2, 1]) if name == "head" else store, index)

        wanted = index[axis]  # A device's part can begin or end inside a head.
        heads = slice(wanted.start // size, -(-wanted.stop // size))
        values = self._fetch(store, (*index[:axis], heads, slice(None), *index[axis + 1 :]))
        if layout.pairs_neighbours(name, self.config):
            values = np.concatenate([values[..., 0::2], values[..., 1::2]], axis=-1)
        values = values.reshape(*values.shape[: axis + 1], -1, *values.shape[axis + 3 :])
        skipped = heads.start * size
        return values[(*[slice(None)] * (axis + 1), slice(wanted.start - skipped, wanted.stop - skipped))]

    def _fetch(self, store: Any, index: Index) -> np.ndarray:
        return self.arrays.read(store[(slice(None), *index)])[0]

    def _scan_axis(self) -> int:
        """Infers MaxText's param_scan_axis from the shape of a norm's scale."""
        norm = next(name for name in self.locations if name.startswith("layers.") and name.endswith("_norm.scale"))
        array = self.locations[norm][0].array
        return 1 if self.stores[array].shape[0] == self.shapes[norm].shape[1] else 0

    def _check_names(self, stored: set[str]) -> None:
        if missing := sorted(self.scan_lengths.keys() - stored):
            raise InputError(
                f"{self.arrays.path} lacks the array {self.prefix}{missing[0]}. {FIX}{self._depth_hint}. "
                "Checkpoints written with fused_qkv, fused_mlp, pipelining or DiLoCo are not read."
            )
        if extra := sorted(stored - self.scan_lengths.keys()):
            raise InputError(
                f"{self.arrays.path} has arrays that this model lacks: {brief(', '.join(extra))}. "
                f"{FIX}{self._depth_hint}."
            )

    def _check_shape(self, name: str, location: layout.ArrayLocation) -> None:
        ours, store = self.shapes[name].shape, self.stores[location.array]
        shape = layout.their_shape(name, ours[1:] if name.startswith("layers.") else ours, self.config.head_dim)
        if location.scan_index is not None:
            shape = (*shape[: self.scan_axis], self.scan_lengths[location.array], *shape[self.scan_axis :])
        padded = name == "embedding" and store.shape == (shape[0] + self.block.padding, shape[1])
        if (store.shape != shape and not padded) or "float" not in store.dtype.name:
            raise InputError(
                f"{self.prefix}{location.array} of {self.arrays.path} is {store.dtype.name} {store.shape}, where this "
                f"model needs floats {shape}. {FIX}{self._depth_hint}."
            )

    @property
    def _depth_hint(self) -> str:
        return ", with twice its base_num_decoder_layers, as it counts pairs" if self.block.suffixes else ""
