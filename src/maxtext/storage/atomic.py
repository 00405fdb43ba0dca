"""Writes files and folders atomically, so that readers see all of one or nothing."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maxtext.errors import InputError, RunError, accessing, brief, is_retryable
from maxtext.storage import access, buckets, temporary
from maxtext.storage.paths import user_path


def write_file(file: Path, content: bytes) -> None:
    """Replaces a file atomically and durably, with retries."""

    def attempt() -> None:
        with buckets.atomic_write(file) as temporary_file, temporary_file.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())

    access.with_retries(file, attempt)


def empty_output_folder(name: str) -> Path:
    """Returns the path of a local output folder, and refuses one that is neither new nor empty."""
    if "://" in name:
        raise InputError(f"{name}: only a local folder is written. Give one, and copy it afterwards.")
    with accessing(name):
        path = Path(os.path.realpath(user_path(name)))
        if access.is_file(path) or access.children(path):
            raise InputError(f"{name} exists and is not an empty folder. Remove it, or give another.")
        if path == Path.cwd() or os.path.ismount(path):
            raise InputError(f"{name} is the current folder or a mount, which cannot be replaced. Give one inside it.")
    return path


@contextmanager
def staged(path: Path, last: str = "") -> Iterator[Path]:
    """Yields a hidden folder that is renamed to `path` on success, and removed otherwise.

    On a mount that cannot rename a folder, the files move one by one. The file `last`, which readers look for, moves
    after all others.
    """
    with temporary.temporary_path(path.parent, path.name) as staging:
        access.with_retries(path, lambda: staging.mkdir(exist_ok=True))
        try:
            yield staging
            _publish(staging, path, last)
        except OSError as error:
            if is_retryable(error):
                with accessing(f"Writing {path}"):
                    raise
            raise RunError(f"Writing {path} failed: {error.strerror or brief(error)}. Nothing was kept.") from error


def _publish(staging: Path, path: Path, last: str) -> None:
    try:
        staging.rename(path)  # This fails if something has been put there meanwhile.
    except OSError as error:
        if error.errno not in buckets.CANNOT_RENAME:
            raise
        _move_files(staging, path, last)


def _move_files(staging: Path, path: Path, last: str) -> None:
    if access.children(path):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
    path.mkdir(exist_ok=True)
    files = (str(file.relative_to(staging)) for file in staging.rglob("*") if file.is_file())
    names = sorted(files, key=lambda name: name == last)
    try:
        for name in names:
            (path / name).parent.mkdir(exist_ok=True)
            (staging / name).rename(path / name)
    except BaseException:
        for name in reversed(names):
            with suppress(OSError):
                if not access.exists(staging / name):  # Otherwise a file of that name is another's.
                    (path / name).unlink()
        raise
