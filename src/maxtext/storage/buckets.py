"""Opens gs:// and s3:// paths, and implements the file operations that differ between buckets and disks."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from maxtext.errors import InputError, brief, optional
from maxtext.storage import access, temporary
from maxtext.storage.access import client, is_remote
from maxtext.storage.bucket_clients import fsspec_options

CLIENTS = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3"), "hf": ("huggingface_hub", "hf")}
COPIES = "~/.cache/maxtext-pretrain/copies"
# Fields that identify an object's content, the most reliable first. Times come last, as S3's are whole seconds.
VERSIONS = ("crc32c", "ETag", "blob_id", "generation", "mtime", "LastModified")
CANNOT_RENAME = (errno.EMFILE, errno.ENOTSUP)  # How a mounted bucket refuses to rename a folder.


def path(url: str) -> Path:
    """Returns a bucket's path, which has the methods of a local one. No request is made until one is called."""
    from upath import UPath

    scheme, _, rest = url.partition("://")
    if scheme.lower() not in CLIENTS or not rest.strip("/"):
        raise InputError(f"{brief(url)} is not a local path, gs://BUCKET/... or s3://BUCKET/...")
    optional(*CLIENTS[scheme.lower()], url)
    return cast(Path, UPath(f"{scheme.lower()}://{rest}", **fsspec_options(scheme.lower())))


def stamp(path: Path) -> tuple[int, Any]:
    """Returns a file's size and a version that changes with each write. It uses ctime too, as mtime can be reset."""

    def read_stamp() -> tuple[int, Any]:
        if is_remote(path):
            filesystem, key = client(path)
            info = filesystem.info(key)
            return info["size"], next((str(info[field]) for field in VERSIONS if info.get(field)), None)
        found = os.stat(path)
        return found.st_size, (found.st_mtime_ns, found.st_ctime_ns)

    return access.with_retries(path, read_stamp)


def contents(path: Path) -> bytes:
    """Returns the bytes of a file that must exist. It makes one request, so no writer can interleave."""
    if (found := access.read(path)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return found


def head(path: Path, limit: int, what: object = None) -> bytes:
    """Returns the first `limit` bytes of a file. Errors start with `what`, or else with the path."""

    def read() -> bytes:
        if not is_remote(path):
            with path.open("rb") as file:
                return file.read(limit)
        filesystem, key = client(path)
        is_longer = filesystem.info(key)["size"] > limit
        return filesystem.cat_file(key, start=0, end=limit) if is_longer else filesystem.cat_file(key)

    return access.with_retries(what or path, read)


def tail(path: Path, limit: int) -> bytes:
    """Returns the last `limit` bytes of a file."""

    def read() -> bytes:
        if not is_remote(path):
            with path.open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - limit, 0))
                return file.read()
        filesystem, key = client(path)
        return filesystem.cat_file(key, start=max(filesystem.info(key)["size"] - limit, 0) or None)

    return access.with_retries(path, read)


def local_copy(path: Path, folder: Path | None = None) -> Path:
    """Returns a local copy for libraries that cannot open buckets. It is reused until the original changes."""
    if not is_remote(path):
        return path
    found = stamp(path)
    name = hashlib.sha256(repr((str(path), found)).encode()).hexdigest()[:32]
    copy = (folder or Path(os.path.expanduser(COPIES))) / name / path.name

    def download() -> None:
        with atomic_write(copy) as temporary_file:
            filesystem, key = client(path)
            filesystem.get_file(key, str(temporary_file))
            if (size := temporary_file.stat().st_size) < found[0]:
                raise ConnectionError(f"only {size} of {found[0]} bytes came")

    if not access.exists(copy):
        access.with_retries(f"Copying {path} to {copy}", download)
    return copy


def upload(file: Path, path: Path) -> None:
    def put() -> None:
        filesystem, key = client(path)
        filesystem.put_file(str(file), key)

    access.with_retries(path, put)


def move(folder: Path, target: Path) -> None:
    """Moves a folder, and can be repeated after a failure. In a bucket, it deletes only after copying everything."""

    def copy_and_delete() -> None:
        (filesystem, old), (_, new) = client(folder), client(target)
        if files := filesystem.find(old):  # With no maxdepth, this is one flat listing, which hides no failure.
            for file in files:
                filesystem.cp_file(file, new + file.removeprefix(old))
            with suppress(FileNotFoundError):  # The client has sent it twice.
                filesystem.rm(files)
            _check_deleted(folder)

    def on_a_disk() -> None:
        try:
            rename(folder, target)
        except OSError as error:
            if error.errno not in CANNOT_RENAME:
                raise
            shutil.copytree(folder, target, dirs_exist_ok=True)
            shutil.rmtree(folder)

    access.with_retries(folder, copy_and_delete if is_remote(folder) else on_a_disk)


def delete(path: Path) -> None:
    """Makes one attempt to delete a file or a folder, if it is there."""
    kind = access.kind(path)
    if kind and is_remote(path):
        filesystem, key = client(path)
        with suppress(FileNotFoundError):  # A client that lost the answer has sent the request again.
            if kind == "folder":
                filesystem.rm(key, recursive=True)
            else:
                filesystem.rm_file(key)
        if kind == "folder":
            _check_deleted(path)
    elif kind == "folder":
        shutil.rmtree(path)
    elif kind:
        path.unlink()


def _check_deleted(folder: Path) -> None:
    """Raises if a bucket's folder still has files, as S3 can refuse to delete some and report success."""
    filesystem, key = client(folder)
    if any(not file.endswith("/") for file in filesystem.find(key)):
        raise ConnectionError("some files were not deleted")


def rename(old: Path, new: Path) -> None:
    """Renames a local path. It is safe to repeat, as a network disk can rename and then lose its reply."""
    new.parent.mkdir(exist_ok=True)
    if access.exists(old) or not access.exists(new):
        os.replace(old, new)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary local file that atomically replaces `path` on success."""
    with temporary.temporary_path(
        Path(tempfile.gettempdir()) if is_remote(path) else path.parent, path.name
    ) as temporary_file:
        yield temporary_file
        stamp(temporary_file)  # Fails if it was never written, which `rename` would take for done.
        if is_remote(path):
            upload(temporary_file, path)
        else:
            access.with_retries(path, lambda: rename(temporary_file, path))
