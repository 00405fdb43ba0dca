"""gs:// and s3:// paths, and the few things that are done to them in another way than to local ones."""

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
from maxtext.storage.access import is_remote as is_remote
from maxtext.storage.bucket_clients import fsspec_options

CLIENTS = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3"), "hf": ("huggingface_hub", "hf")}
COPIES = "~/.cache/maxtext-pretrain/copies"
# What tells one content of an object from another, the best first. Times come last, as S3's are whole seconds.
VERSIONS = ("crc32c", "ETag", "blob_id", "generation", "mtime", "LastModified")
CANNOT_RENAME = (errno.EMFILE, errno.ENOTSUP)  # How a mounted bucket refuses to rename a folder.


def path(url: str) -> Path:
    """It has the methods of a local path. Nothing is contacted until one is called."""
    from upath import UPath

    scheme, _, rest = url.partition("://")
    if scheme.lower() not in CLIENTS or not rest.strip("/"):
        raise InputError(f"{brief(url)} is not a local path, gs://BUCKET/... or s3://BUCKET/...")
    optional(*CLIENTS[scheme.lower()], url)
    return cast(Path, UPath(f"{scheme.lower()}://{rest}", **fsspec_options(scheme.lower())))


def stamp(path: Path) -> tuple[int, Any]:
    """The size, and something that changes with each write. A program can set a file's mtime back, but not ctime."""

    def ask() -> tuple[int, Any]:
        if is_remote(path):
            info = cast(Any, path).fs.info(cast(Any, path).path)
            return info["size"], next((str(info[key]) for key in VERSIONS if info.get(key)), None)
        found = os.stat(path)
        return found.st_size, (found.st_mtime_ns, found.st_ctime_ns)

    return access.with_retries(path, ask)


def contents(path: Path) -> bytes:
    """In one request, so another writer cannot come between."""
    if (found := access.read(path)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return found


def head(path: Path, limit: int, what: object = None) -> bytes:
    """The first `limit` bytes, or all of a shorter file. Errors start with `what`, or else with the path."""

    def read() -> bytes:
        if not is_remote(path):
            with path.open("rb") as file:
                return file.read(limit)
        system, key = cast(Any, path).fs, cast(Any, path).path
        return system.cat_file(key, start=0, end=limit) if system.info(key)["size"] > limit else system.cat_file(key)

    return access.with_retries(what or path, read)


def local_copy(path: Path, folder: Path | None = None) -> Path:
    """For libraries that open only local files. The copy is kept, and used again while the original is the same."""
    if not is_remote(path):
        return path
    found = stamp(path)
    name = hashlib.sha256(repr((str(path), found)).encode()).hexdigest()[:32]
    copy = (folder or Path(os.path.expanduser(COPIES))) / name / path.name

    def download() -> None:
        with written_whole(copy) as draft:
            cast(Any, path).fs.get_file(cast(Any, path).path, str(draft))
            if (size := draft.stat().st_size) < found[0]:
                raise ConnectionError(f"only {size} of {found[0]} bytes came")

    if not access.exists(copy):
        access.with_retries(f"Copying {path} to {copy}", download)
    return copy


def upload(file: Path, path: Path) -> None:
    access.with_retries(path, lambda: cast(Any, path).fs.put_file(str(file), cast(Any, path).path))


def move(folder: Path, target: Path) -> None:
    """After a failure, the same call does the rest. In a bucket, nothing is deleted until all is copied."""

    def copy_and_delete() -> None:
        system, old, new = cast(Any, folder).fs, cast(Any, folder).path, cast(Any, target).path
        if files := system.find(old):  # With no maxdepth, this is one flat listing, which hides no failure.
            for file in files:
                system.cp_file(file, new + file.removeprefix(old))
            with suppress(FileNotFoundError):  # The client has sent it twice.
                system.rm(files)
            if any(not file.endswith("/") for file in system.find(old)):  # S3 can refuse some, and report success.
                raise ConnectionError("some files were not deleted")

    def on_a_disk() -> None:
        try:
            rename(folder, target)
        except OSError as error:
            if error.errno not in CANNOT_RENAME:
                raise
            shutil.copytree(folder, target, dirs_exist_ok=True)
            shutil.rmtree(folder)

    access.with_retries(folder, copy_and_delete if is_remote(folder) else on_a_disk)


def rename(old: Path, new: Path) -> None:
    """Of local paths, and safe to repeat: a network disk can do it, and then lose its answer."""
    new.parent.mkdir(exist_ok=True)
    if access.exists(old) or not access.exists(new):
        os.replace(old, new)


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A local file to write, which takes the place of `path` if all goes well."""
    with temporary.draft_in(Path(tempfile.gettempdir()) if is_remote(path) else path.parent, path.name) as draft:
        yield draft
        stamp(draft)  # One that was never written must not pass for one that has been renamed.
        if is_remote(path):
            upload(draft, path)
        else:
            access.with_retries(path, lambda: rename(draft, path))
