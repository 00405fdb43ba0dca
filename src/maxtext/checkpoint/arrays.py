"""Opens the arrays of an Orbax checkpoint one by one, so that any part of one is read without the rest."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorstore as ts

from maxtext.configs import hub
from maxtext.configs.bucket_clients import tensorstore_options
from maxtext.errors import InputError, brief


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


class Arrays:
    """Those of one step's folder, under their paths joined by dots."""

    def __init__(self, path: Path) -> None:
        self.path, self.context = path, ts.Context()
        metadata = hub.read_json(path / "items" / "_METADATA")
        with self.reading():
            self.driver = "zarr3" if metadata.get("use_zarr3") else "zarr"
            leaves = [x for x in metadata["tree_metadata"].values() if not x["value_metadata"]["skip_deserialize"]]
            self.names = {".".join(str(part["key"]) for part in leaf["key_metadata"]) for leaf in leaves}
        # Unless Orbax left out the chunks that are all 0, a chunk that is missing is damage.
        self.sparse = not metadata.get("store_array_data_equal_to_fill_value")
        self.in_database = (path / "items" / "manifest.ocdbt").exists()

    def open(self, name: str) -> ts.TensorStore:
        items = self.path / "items"
        store = {"driver": "ocdbt", "base": kvstore(items), "path": name} if self.in_database else kvstore(items / name)
        spec = {"driver": self.driver, "kvstore": store, "fill_missing_data_reads": self.sparse}
        with self.reading():
            return ts.open(spec, read=True, context=self.context).result()

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{self.path} is damaged ({brief(error)}). Copy it again, or use another step.") from error
