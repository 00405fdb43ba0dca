"""Writes the mean of checkpoints' weights as a checkpoint, a block at a time."""

import json
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from maxtext.checkpoint import checksums, manifest, origin
from maxtext.checkpoint.arrays import Arrays, block_lengths, blocks, kvstore
from maxtext.checkpoint.manifest import CURSOR, MANIFEST, Checkpoint
from maxtext.checkpoint.restoring import weight_arrays
from maxtext.checkpoint.steps import COMMIT, Steps
from maxtext.errors import InputError, RunError, cause, is_retryable
from maxtext.storage import access
from maxtext.storage.atomic import write_file
from maxtext.storage.lease import Lease

BLOCK_ELEMENTS = 2**22
MIN_CORRELATION = 0.2  # Weights from two random starts have about 0, however alike their training was.


def write_mean(lease: Lease, sources: Sequence[Checkpoint]) -> Path:
    """Writes the sources' mean weights in float32 into the leased run, and returns the new step's folder.

    The new checkpoint has the step number and the settings of the latest source.
    """
    out = lease.run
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
    latest = max(sources, key=_step)
    lease.check()
    steps = Steps(out / "checkpoints")
    steps.sweep()
    if (folder_name := steps.begin(_step(latest))) is None:
        raise InputError(f"Another job is writing {out}. Stop it, or give another OUT.")
    temporary, array_checksums = steps.folder / folder_name, {}
    try:
        for name in shapes[0]:
            lease.check()
            array_checksums[f"params.{name}"] = _mean(arrays, name, temporary / "items" / f"params.{name}")
        described = manifest.verified(latest.path)
        described |= {"metrics_file": ""}
        described |= {"mean_of": [str(each.path) for each in sources], "evaluations": {}}
        described["settings"] |= {"run_name": out.name, "metrics_file": ""}
        files = {f"{origin.FOLDER}/{name}": content for name, content in latest.origin.items()}
        files |= {"items/_METADATA": _orbax_metadata(array_checksums), f"items/{COMMIT}": b"", CURSOR: b"{}"}
        for name, content in (files | {MANIFEST: manifest.sealed(described, array_checksums, {})}).items():
            write_file(temporary / name, content)
        if steps.in_place:  # With no lock, a job that lost the lease can have written here before it noticed.
            _read_back(Arrays(temporary, array_checksums))
        lease.check()
        steps.commit(_step(latest))
    finally:
        with suppress(Exception):
            lease.check()  # Otherwise the temporary folder is now the other job's.
            steps.sweep()
    return steps.folder / str(_step(latest))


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


def _read_back(written: Arrays) -> None:
    for name, expected in written.checksums.items():
        store, found = written.open(name), 0
        for index in blocks(store.shape, block_lengths(store, BLOCK_ELEMENTS, range(store.ndim))):
            found += checksums.of_block(written.read(store[index])[0], [part.start for part in index], store.shape)
        if found % checksums.MODULUS != expected:
            raise RunError(f"Another job has written to {written.path} too. Run one, or give another OUT.")


def _step(saved: Checkpoint) -> int:
    return int(saved.path.name) if saved.path.name.isdecimal() else 0


def _mean(sources: Sequence[Arrays], weight: str, folder: Path) -> int:
    """Writes the mean of one weight and returns its checksum. Only one source's block is in memory at a time."""
    names = [weight_arrays(each)[weight] for each in sources]
    stores = [each.open(name) for each, name in zip(sources, names, strict=True)]
    shape, read, written = stores[0].shape, [0] * len(sources), 0
    block_shape = block_lengths(stores[0], BLOCK_ELEMENTS, range(len(shape)))
    metadata = {"shape": shape, "chunks": block_shape, "dtype": "<f4", "compressor": {"id": "zstd", "level": 1}}
    spec = {"driver": "zarr", "kvstore": kvstore(folder), "metadata": metadata, "store_data_equal_to_fill_value": True}
    target = _writing(folder, lambda: ts.open(spec, create=True, open=True).result())
    for index in blocks(shape, block_shape):
        starts, total = [part.start for part in index], np.zeros([part.stop - part.start for part in index])
        for number, (source, store) in enumerate(zip(sources, stores, strict=True)):
            (block,) = source.read(store[index])
            read[number] += checksums.of_block(block, starts, shape)
            total += block
        total /= len(sources)
        mean = total.astype(np.float32)
        written += checksums.of_block(mean, starts, shape)
        _writing(folder, lambda: target[index].write(mean).result())  # noqa: B023
    for source, name, found in zip(sources, names, read, strict=True):
        source.verify(name, found % checksums.MODULUS)
    return written % checksums.MODULUS


def _writing(folder: Path, action: Any) -> Any:
    def attempt() -> Any:
        try:
            return action()
        except ValueError as error:  # TensorStore's, whatever went wrong.
            if is_retryable(error):
                raise
            raise RunError(f"Writing {folder} failed: {cause(error)}. Nothing was kept.") from error

    return access.with_retries(folder, attempt)


def _orbax_metadata(names: Any) -> bytes:
    """Returns the file in which Orbax lists a checkpoint's arrays."""
    value = {"value_type": "np.ndarray", "skip_deserialize": False}
    tree = {str((x,)): {"key_metadata": [{"key": x, "key_type": 2}], "value_metadata": value} for x in names}
    form = {"use_ocdbt": False, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
    return json.dumps({"tree_metadata": tree, **form}).encode()
