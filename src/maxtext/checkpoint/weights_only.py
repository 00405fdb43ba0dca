"""Writes a checkpoint that has weights and no optimizer's state, a block of one array at a time."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from maxtext.checkpoint import checksums, manifest, origin
from maxtext.checkpoint.arrays import Arrays, block_lengths, blocks, kvstore
from maxtext.checkpoint.manifest import CURSOR, MANIFEST
from maxtext.checkpoint.steps import COMMIT, Steps
from maxtext.errors import InputError, RunError, cause, is_retryable
from maxtext.specs.lora import WITHOUT_ADAPTERS
from maxtext.storage import access
from maxtext.storage.atomic import write_file
from maxtext.storage.lease import Lease

BLOCK_ELEMENTS = 2**22


class ArrayWriter:
    """Writes one float32 array in blocks, and adds up its checksum. Each element must be written once."""

    def __init__(self, folder: Path, shape: Sequence[int], chunks: Sequence[int]) -> None:
        self.folder, self.shape, self.checksum = folder, shape, 0
        metadata = {"shape": shape, "chunks": chunks, "dtype": "<f4", "compressor": {"id": "zstd", "level": 1}}
        form = {"driver": "zarr", "store_data_equal_to_fill_value": True}
        spec = form | {"kvstore": kvstore(folder), "metadata": metadata}
        self._store = self._with_retries(lambda: ts.open(spec, create=True, open=True).result())

    def write(self, index: Sequence[slice], block: np.ndarray) -> None:
        block = block.astype(np.float32, copy=False)
        self.checksum += checksums.of_block(block, [part.start for part in index], self.shape)
        self.checksum %= checksums.MODULUS
        self._with_retries(lambda: self._store[tuple(index)].write(block).result())

    def _with_retries(self, action: Callable[[], Any]) -> Any:
        def attempt() -> Any:
            try:
                return action()
            except ValueError as error:  # TensorStore's, whatever went wrong.
                if is_retryable(error):
                    raise
                raise RunError(f"Writing {self.folder} failed: {cause(error)}. Nothing was kept.") from error

        return access.with_retries(self.folder, attempt)


def write_step(
    lease: Lease,
    step: int,
    description: dict[str, Any],
    origin_files: origin.Files,
    made_from: Sequence[str],
    weights: Mapping[str, Callable[[Path], int]],
) -> Path:
    """Writes one checkpoint into the leased run, and returns its folder.

    `description` is its manifest. Each function of `weights` writes that weight to a folder, and returns its checksum.
    They must merge any LoRA adapters, as the new checkpoint has none.
    """
    out = lease.run
    lease.check()
    steps = Steps(out / "checkpoints")
    steps.sweep()
    if (folder_name := steps.begin(step)) is None:
        raise InputError(f"Another job is writing {out}. Stop it, or give another OUT.")
    temporary, array_checksums = steps.folder / folder_name, {}
    try:
        for name, write in weights.items():
            lease.check()
            array_checksums[f"params.{name}"] = write(temporary / "items" / f"params.{name}")
        settings = description["settings"] | {"run_name": out.name, "metrics_file": ""} | WITHOUT_ADAPTERS
        changed = {"settings": settings, "metrics_file": "", "mean_of": list(made_from), "evaluations": {}}
        files = {f"{origin.FOLDER}/{name}": content for name, content in origin_files.items()}
        files |= {"items/_METADATA": _orbax_metadata(array_checksums), f"items/{COMMIT}": b"", CURSOR: b"{}"}
        for name, content in (files | {MANIFEST: manifest.sealed(description | changed, array_checksums, {})}).items():
            write_file(temporary / name, content)
        if steps.in_place:  # With no lock, a job that lost the lease can have written here before it noticed.
            _read_back(Arrays(temporary, array_checksums))
        lease.check()
        steps.commit(step)
    finally:
        with suppress(Exception):
            lease.check()  # Otherwise the temporary folder is now the other job's.
            steps.sweep()
    return steps.folder / str(step)


def step_number(path: Path) -> int:
    """Returns the number of a step's folder, or 0 for a copy under another name."""
    return int(path.name) if path.name.isdecimal() else 0


def _read_back(written: Arrays) -> None:
    for name, expected in written.checksums.items():
        store, found = written.open(name), 0
        for index in blocks(store.shape, block_lengths(store, BLOCK_ELEMENTS, range(store.ndim))):
            found += checksums.of_block(written.read(store[index])[0], [part.start for part in index], store.shape)
        if found % checksums.MODULUS != expected:
            raise RunError(f"Another job has written to {written.path} too. Run one, or give another OUT.")


def _orbax_metadata(names: Any) -> bytes:
    """Returns the file in which Orbax lists a checkpoint's arrays."""
    value = {"value_type": "np.ndarray", "skip_deserialize": False}
    tree = {str((x,)): {"key_metadata": [{"key": x, "key_type": 2}], "value_metadata": value} for x in names}
    form = {"use_ocdbt": False, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
    return json.dumps({"tree_metadata": tree, **form}).encode()
