"""Opens the arrays of an Orbax checkpoint one by one, so that any part of one is read without the rest."""

import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tensorstore as ts

from maxtext.checkpoint.steps import unreadable
from maxtext.errors import Damaged, RunError, brief, cause, is_retryable, is_transient
from maxtext.storage import access
from maxtext.storage.bucket_clients import tensorstore_options

T = TypeVar("T")


def kvstore(folder: Path) -> dict[str, Any]:
    """Returns TensorStore's spec for a folder on a disk or in a bucket."""
    scheme, remote, rest = str(folder).partition("://")
    if not remote:
        return {"driver": "file", "path": f"{folder}/"}
    bucket, _, path = rest.partition("/")
    spec: dict[str, Any] = {"driver": {"gs": "gcs"}.get(scheme, scheme), "bucket": bucket, "path": f"{path}/"}
    spec |= tensorstore_options(spec["driver"])
    if scheme == "s3" and "AWS_ACCESS_KEY_ID" in os.environ:  # Otherwise it logs each other place that it tries.
        spec["aws_credentials"] = {"type": "environment"}
    if scheme == "s3" and (endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")):
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        return spec | {"endpoint": endpoint.rstrip("/"), "aws_region": region}
    return spec


def block_lengths(store: Any, max_elements: int, axes: Sequence[int]) -> list[int]:
    """Returns the shape of a block of at most `max_elements`, grown along `axes` from the last to the first.

    A block is made of whole chunks, as reading part of a chunk costs as much as reading all of it.
    """
    lengths = [max(length, 1) for length in store.chunk_layout.read_chunk.shape]
    for axis in reversed(axes):
        lengths[axis] = min(lengths[axis] * max(max_elements // math.prod(lengths), 1), max(store.shape[axis], 1))
    return lengths


def blocks(shape: Sequence[int], lengths: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Yields the index of each block when an array of `shape` is cut into blocks with these `lengths`."""
    slices_by_axis = [
        [slice(start, min(start + length, size)) for start in range(0, size, length)]
        for length, size in zip(lengths, shape, strict=True)
    ]
    return itertools.product(*slices_by_axis)


class Arrays:
    """Reads the arrays of one checkpoint step. Each is named by its path in the tree, joined by dots."""

    def __init__(self, path: Path, checksums: dict[str, int] | None = None) -> None:
        """Lists the arrays of the step at `path`. `checksums` come from its manifest, if it has any."""
        self.path, self.checksums, self.context = path, checksums or {}, ts.Context()
        content = access.read(path / "items" / "_METADATA")
        with self.reading("its list of arrays"):
            metadata = json.loads(content or b"")
            self.driver = "zarr3" if metadata.get("use_zarr3") else "zarr"
            leaves = [x for x in metadata["tree_metadata"].values() if not x["value_metadata"]["skip_deserialize"]]
            self.names = {".".join(str(part["key"]) for part in leaf["key_metadata"]) for leaf in leaves}
        if self.checksums and (unsaved := sorted(self.names - self.checksums.keys())):
            raise Damaged(f"{path} is damaged: it lists an array that was not saved, {brief(unsaved[0])}.")
        # Unless Orbax left out the chunks that are all 0, a chunk that is missing is damage.
        self.sparse = not metadata.get("store_array_data_equal_to_fill_value")
        self.in_database = access.exists(path / "items" / "manifest.ocdbt")

    def open(self, name: str) -> ts.TensorStore:
        items = self.path / "items"
        store = {"driver": "ocdbt", "base": kvstore(items), "path": name} if self.in_database else kvstore(items / name)
        spec = {"driver": self.driver, "kvstore": store, "fill_missing_data_reads": self.sparse}
        return self._with_retries(lambda: ts.open(spec, read=True, context=self.context).result())

    def read(self, *parts: ts.TensorStore) -> list[np.ndarray]:
        """Reads these parts of arrays concurrently."""
        return self._with_retries(lambda: [reading.result() for reading in [part.read() for part in parts]])

    def verify(self, name: str, *found: int) -> None:
        if self.checksums and set(found) != {self.checksums[name]}:
            raise unreadable(self.path, f"{self.path} is damaged: the array {name} does not match its checksum.")

    @contextmanager
    def reading(self, what: str = "a file of its arrays") -> Iterator[None]:
        """Translates a failed read. It counts as damage only if the store answered."""
        try:
            yield
        except (ValueError, OSError, LookupError, TypeError, AttributeError) as error:
            if is_retryable(error):
                raise
            if is_transient(error):
                raise RunError(
                    f"{self.path} cannot be read now: {cause(error)}. Run again once that is fixed."
                ) from error
            raise unreadable(self.path, f"{self.path} is damaged: {what} is missing, cut short or changed.") from error

    def _with_retries(self, action: Callable[[], T]) -> T:
        return access.with_retries(f"{self.path} cannot be read now", lambda: self.reading()(action)())
