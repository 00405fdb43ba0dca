"""Writes the mean of checkpoints' weights as a checkpoint, a block at a time."""

import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from maxtext.checkpoint import manifest
from maxtext.checkpoint.arrays import Arrays, block_lengths, blocks
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.checkpoint.restoring import weight_arrays
from maxtext.checkpoint.weight_reader import WeightReader
from maxtext.checkpoint.weights_only import BLOCK_ELEMENTS, ArrayWriter, step_number, write_step
from maxtext.errors import InputError
from maxtext.storage.lease import Lease

MIN_CORRELATION = 0.2  # Weights from two random starts have about 0, however alike their training was.


def write_mean(lease: Lease, sources: Sequence[Checkpoint]) -> Path:
    """Writes the sources' mean weights in float32 into the leased run, and returns the new step's folder.

    The new checkpoint has the step number and the settings of the latest source. LoRA adapters are merged first.
    """
    arrays = [Arrays(each.path, manifest.checksums(each.path)) for each in sources]
    shapes = [{name: each.open(full).shape for name, full in weight_arrays(each).items()} for each in arrays]
    for each, own in zip(arrays, shapes, strict=True):
        for name in own | shapes[0]:
            if own.get(name) != shapes[0].get(name):
                raise InputError(
                    f"{each.path} and {arrays[0].path} differ in the shape of {name}. Give one model's steps."
                )
    for other in arrays[1:]:
        _check_related(arrays[0], other)
    latest, paths = max(sources, key=lambda each: step_number(each.path)), [str(each.path) for each in sources]
    weights = {name: partial(_mean, arrays, name) for name in shapes[0]}
    return write_step(lease, step_number(latest.path), manifest.verified(latest.path), latest.origin, paths, weights)


def _check_related(first: Arrays, other: Arrays) -> None:
    """Refuses weights from another start, whose units stand in another order, so that their mean is worse than either.

    The weights themselves tell. Settings do not: a resume can change them, and the paths in them can have moved.
    """
    if first.path.parent == other.path.parent and first.path.parent.name == "checkpoints":
        return
    found, theirs = [], weight_arrays(other)
    for weight, name in weight_arrays(first).items():
        store = first.open(name)
        matrix_ndim = 3 if weight.startswith("layers.") else 2
        if store.ndim >= matrix_ndim and store.size:  # Norms and biases can begin alike anyway.
            index = next(blocks(store.shape, block_lengths(store, BLOCK_ELEMENTS // 16, range(store.ndim))))
            parts = *first.read(store[index]), *other.read(other.open(theirs[weight])[index])
            a, b = (part.ravel()[:BLOCK_ELEMENTS].astype(np.float32) for part in parts)
            if a.std() > 0 and b.std() > 0:
                found.append(np.corrcoef(a, b)[0, 1])
    if found and (correlation := statistics.median(found)) < MIN_CORRELATION:
        raise InputError(
            f"{other.path} began from different weights than {first.path}, or has moved too far from them: their "
            f"correlation is {correlation:.2f}. Give steps of one run, or of runs with one init_weights_seed or parent."
        )


def _mean(sources: Sequence[Arrays], weight: str, folder: Path) -> int:
    """Writes the mean of one weight and returns its checksum. Only one source's block is in memory at a time."""
    readers = [WeightReader(each, weight_arrays(each)[weight]) for each in sources]
    shape = readers[0].store.shape
    lengths = block_lengths(readers[0].store, BLOCK_ELEMENTS, range(len(shape)))
    target = ArrayWriter(folder, shape, lengths)
    for index in blocks(shape, lengths):
        total = np.zeros([part.stop - part.start for part in index])
        for reader in readers:
            total += reader.read(index)
        total /= len(sources)
        target.write(index, total)
    for reader in readers:
        reader.verify()
    return target.checksum
