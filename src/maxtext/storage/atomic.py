"""Makes a folder appear whole or not at all."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maxtext.errors import InputError, RunError, accessing, brief, is_retryable
from maxtext.storage import access, buckets, temporary
from maxtext.storage.paths import user_path


def write_file(file: Path, content: bytes) -> None:
    def attempt() -> None:
        with buckets.written_whole(file) as draft, draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())

    access.with_retries(file, attempt)


def vacant(name: str) -> Path:
    """The path of a local folder that is new or empty."""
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
    """A hidden folder beside `path`, which takes its name if all goes well, and is removed otherwise.

    On a mount that cannot rename a folder, its files move one by one, and `last`, which readers look for, after all.
    """
    with temporary.draft_in(path.parent, path.name) as partial:
        access.with_retries(path, lambda: partial.mkdir(exist_ok=True))
        try:
            yield partial
            _publish(partial, path, last)
        except OSError as error:
            if is_retryable(error):
                with accessing(f"Writing {path}"):
                    raise
            raise RunError(f"Writing {path} failed: {error.strerror or brief(error)}. Nothing was kept.") from error


def _publish(partial: Path, path: Path, last: str) -> None:
    try:
        partial.rename(path)  # This fails if something has been put there meanwhile.
    except OSError as error:
        if error.errno not in buckets.CANNOT_RENAME:
            raise
        _move_files(partial, path, last)


def _move_files(partial: Path, path: Path, last: str) -> None:
    if access.children(path):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
    path.mkdir(exist_ok=True)
    files = (str(file.relative_to(partial)) for file in partial.rglob("*") if file.is_file())
    names = sorted(files, key=lambda name: name == last)
    try:
        for name in names:
            (path / name).parent.mkdir(exist_ok=True)
            (partial / name).rename(path / name)
    except BaseException:
        for name in reversed(names):
            with suppress(OSError):
                if not access.exists(partial / name):  # Otherwise a file of that name is another's.
                    (path / name).unlink()
        raise
