"""gs:// and s3:// paths, and the few things that are done to them in another way than to local ones."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from maxtext.configs.bucket_clients import fsspec_options
from maxtext.errors import InputError, accessing, brief, optional
from maxtext.storage import is_remote as is_remote

CLIENTS = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3"), "hf": ("huggingface_hub", "hf")}
COPIES = "~/.cache/maxtext-pretrain/copies"


def path(url: str) -> Path:
    """It has the methods of a local path. Nothing is contacted until one is called."""
    from upath import UPath

    scheme, _, rest = url.partition("://")
    if scheme.lower() not in CLIENTS or not rest.strip("/"):
        raise InputError(f"{brief(url)} is not a local path, gs://BUCKET/... or s3://BUCKET/...")
    optional(*CLIENTS[scheme.lower()], url)
    return cast(Path, UPath(f"{scheme.lower()}://{rest}", **fsspec_options(scheme.lower())))


def stamp(path: Path) -> tuple[int, Any]:
    """The size, and something that changes with each write."""
    with accessing(path):
        stat = path.stat()
        return stat.st_size, stat.st_mtime if is_remote(path) else stat.st_mtime_ns


def contents(path: Path) -> bytes:
    """In one request, so another writer cannot come between."""
    return cast(Any, path).fs.cat_file(cast(Any, path).path) if is_remote(path) else path.read_bytes()


def local_copy(path: Path, folder: Path | None = None) -> Path:
    """For libraries that open only local files. The copy is kept, and used again while the original is the same."""
    if not is_remote(path):
        return path
    name = hashlib.sha256(repr((str(path), stamp(path))).encode()).hexdigest()[:32]
    copy = (folder or Path(os.path.expanduser(COPIES))) / name / path.name
    if not copy.exists():
        with accessing(f"Copying {path} to {copy}"), written_whole(copy) as draft:
            cast(Any, path).fs.get_file(cast(Any, path).path, str(draft))
    return copy


def upload(file: Path, path: Path) -> None:
    cast(Any, path).fs.put_file(str(file), cast(Any, path).path)


def move(folder: Path, target: Path) -> None:
    if is_remote(folder):
        system, old, new = cast(Any, folder).fs, cast(Any, folder).path, cast(Any, target).path
        files = system.find(old)
        for file in files:
            system.cp_file(file, new + file.removeprefix(old))
        system.rm(files)
    else:
        target.parent.mkdir(exist_ok=True)
        folder.rename(target)


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A local file to write, which takes the place of `path` if all goes well."""
    if not is_remote(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix=".partial-", dir=None if is_remote(path) else path.parent)
    try:
        yield (draft := Path(folder, path.name))
        upload(draft, path) if is_remote(path) else os.replace(draft, path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
