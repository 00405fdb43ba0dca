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
    """TensorStore's description of a folder."""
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


def block_sides(store: Any, most: int, axes: Sequence[int]) -> list[int]:
    """Whole chunks, as a part of one costs as much to read, joined up to `most` numbers: first along the last axis."""
    sides = [max(side, 1) for side in store.chunk_layout.read_chunk.shape]
    for axis in reversed(axes):
        sides[axis] = min(sides[axis] * max(most // math.prod(sides), 1), max(store.shape[axis], 1))
    return sides


def blocks(shape: Sequence[int], sides: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    cuts = zip(sides, shape, strict=True)
    return itertools.product(*([slice(at, min(at + side, size)) for at in range(0, size, side)] for side, size in cuts))


class Arrays:
    """Those of one step's folder, under their paths joined by dots."""

    def __init__(self, path: Path, checksums: dict[str, int] | None = None) -> None:
        """`checksums` are those of its manifest, if it has any."""
        self.path, self.checksums, self.context = path, checksums or {}, ts.Context()
        content = access.read(path / "items" / "_METADATA")
        with self.reading("its list of arrays"):
            metadata = json.loads(content or b"")
            self.driver = "zarr3" if metadata.get("use_zarr3") else "zarr"
            leaves = [x for x in metadata["tree_metadata"].values() if not x["value_metadata"]["skip_deserialize"]]
            self.names = {".".join(str(part["key"]) for part in leaf["key_metadata"]) for leaf in leaves}
        if self.checksums and (odd := sorted(self.names - self.checksums.keys())):
            raise Damaged(f"{path} is damaged: it lists an array that was not saved, {brief(odd[0])}.")
        # Unless Orbax left out the chunks that are all 0, a chunk that is missing is damage.
        self.sparse = not metadata.get("store_array_data_equal_to_fill_value")
        self.in_database = access.exists(path / "items" / "manifest.ocdbt")

    def open(self, name: str) -> ts.TensorStore:
        items = self.path / "items"
        store = {"driver": "ocdbt", "base": kvstore(items), "path": name} if self.in_database else kvstore(items / name)
        spec = {"driver": self.driver, "kvstore": store, "fill_missing_data_reads": self.sparse}
        return self._patiently(lambda: ts.open(spec, read=True, context=self.context).result())

    def read(self, *parts: ts.TensorStore) -> list[np.ndarray]:
        """All at once."""
        return self._patiently(lambda: [reading.result() for reading in [part.read() for part in parts]])

    def verify(self, name: str, *found: int) -> None:
        if self.checksums and set(found) != {self.checksums[name]}:
            raise unreadable(self.path, f"{self.path} is damaged: the array {name} does not match its checksum.")

    @contextmanager
    def reading(self, what: str = "a file of its arrays") -> Iterator[None]:
        """A failure is damage only if the store gave an answer."""
        try:
            yield
        except (ValueError, OSError, LookupError, TypeError, AttributeError) as error:
            if is_retryable(error):
                raise
            if is_transient(error):
                raise RunError(
                    f"{self.path} cannot be read now: {cause(error)}. Run again once that is mended."
                ) from error
            raise unreadable(self.path, f"{self.path} is damaged: {what} is missing, cut short or changed.") from error

    def _patiently(self, action: Callable[[], T]) -> T:
        return access.with_retries(f"{self.path} cannot be read now", lambda: self.reading()(action)())
