"""Lets Orbax, which knows only disks and gs://, use s3://. Its arrays go through TensorStore's own S3 driver."""

import os
from functools import cache
from typing import Any

from maxtext.checkpoint.arrays import kvstore
from maxtext.configs.files import user_path

MARKER = ".folder"


@cache
def teach_orbax() -> None:
    import s3fs
    from etils.epath import backend
    from orbax.checkpoint._src.serialization import tensorstore_utils

    class WithFolders(s3fs.S3FileSystem):
        """Orbax waits for the folders that it makes, and S3 has no empty ones."""

        async def _mkdir(self, path: str, *arguments: Any, **options: Any) -> None:
            await self._pipe_file(f"{path.rstrip('/')}/{MARKER}", b"")

        _makedirs = _mkdir

    folders, system_of, build = (
        WithFolders(use_listings_cache=False),
        backend.fsspec_backend.fs,
        tensorstore_utils.build_kvstore_tspec,
    )

    def build_for_s3(directory: str, name: str | None = None, **options: Any) -> Any:
        if not str(directory).startswith("s3://"):
            return build(directory, name, **options)
        return _on_s3(build(f"/{str(directory).removeprefix('s3://')}", name, **options))

    backend.fsspec_backend.fs = lambda path: folders if os.fspath(path).startswith("s3://") else system_of(path)
    tensorstore_utils.build_kvstore_tspec = build_for_s3


def _on_s3(spec: Any) -> Any:
    """A spec for /BUCKET/PATH on a disk, as one for s3://BUCKET/PATH."""
    if not isinstance(spec, dict):
        return spec
    if spec.get("driver") == "file":
        return kvstore(user_path(f"s3:/{spec['path']}")) | {"path": spec["path"].split("/", 2)[2]}
    return {key: _on_s3(value) for key, value in spec.items() if key != "manifest"}
