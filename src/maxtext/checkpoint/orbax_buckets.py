"""Lets Orbax, which knows only disks and gs://, write to s3://, and gives it our time limits in both kinds of bucket.

This replaces one private function of Orbax's, the one that describes a folder to TensorStore. There is no public way:
the function takes every path but gs:// for a disk's, and Orbax makes TensorStore's contexts, which hold the number of
retries, itself.
"""

from functools import cache
from typing import Any

import fsspec
from orbax.checkpoint._src.serialization import tensorstore_utils

from maxtext.checkpoint.arrays import kvstore
from maxtext.storage.bucket_clients import fsspec_options, tensorstore_options
from maxtext.storage.paths import user_path

_orbax_spec = tensorstore_utils.build_kvstore_tspec


@cache
def configure(scheme: str) -> None:
    """Prepares Orbax to write to buckets of this scheme."""
    # Orbax lists the hosts' parts and writes its list of arrays with a client of its own, which takes these defaults.
    fsspec.config.conf.setdefault(scheme, {}).update(fsspec_options(scheme))
    tensorstore_utils.build_kvstore_tspec = _spec


def _spec(directory: str, name: str | None = None, **options: Any) -> Any:
    if str(directory).startswith("s3://"):
        return _on_s3(_orbax_spec(str(directory).removeprefix("s3:/"), name, **options))
    spec = _orbax_spec(directory, name, **options)
    if (store := spec.get("base", spec))["driver"] == "gcs":
        store |= tensorstore_options("gcs")
    return spec


def _on_s3(spec: Any) -> Any:
    """Rewrites a spec for /BUCKET/PATH on a disk as one for s3://BUCKET/PATH."""
    if not isinstance(spec, dict):
        return spec
    if spec.get("driver") == "file":
        return kvstore(user_path(f"s3:/{spec['path']}")) | {"path": spec["path"].split("/", 2)[2]}
    return {key: _on_s3(value) for key, value in spec.items() if key != "manifest"}
