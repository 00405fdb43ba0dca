"""The ways in which a command ends early, and the notes that it prints on the way."""

import difflib
import importlib
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

BUCKET_CLIENTS = ("aiohttp", "botocore", "gcsfs", "google")  # Their failures are not OSErrors.


class CommandError(Exception):
    """A message for the user and an exit code. The command line shows no traceback for it."""

    exit_code = 1


class InputError(CommandError, ValueError):
    """A setting or file that cannot be used. The message names it, and the fix."""

    exit_code = 2


class RunError(CommandError, RuntimeError):
    """The input was good, but the run failed."""


class Damaged(InputError):
    """A checkpoint that cannot be read, so that an earlier one may serve."""


class DataRanOut(RunError):
    """The state is good, and is saved."""


class Stopped(CommandError):
    """A signal ended the run."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


LOST_PEER = 42  # An exit code after which XPK starts the job again.
silent = threading.Event()  # Set on every host but the first.


def note(message: str) -> None:
    if not silent.is_set():
        print(f"note: {message}", file=sys.stderr, flush=True)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    near = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def brief(value: object, limit: int = 200) -> str:
    """The value on one line, short enough for a message."""
    text = " ".join(str(value).split())
    return text if len(text) <= limit else text[:limit] + "..."


@contextmanager
def accessing(what: object) -> Iterator[None]:
    """Turns a failure to read or write a user's file into an InputError that starts with `what`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{what} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except (OSError, EOFError) as error:
        raise InputError(f"{what}: {getattr(error, 'strerror', None) or brief(error)}. Check the path.") from error
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in BUCKET_CLIENTS:
            raise
        raise InputError(f"{what}: {brief(error)}. Check the bucket and your credentials.") from error


def passing(error: BaseException | None) -> bool:
    """Whether a failure to read says nothing about what was read."""
    if error is None:
        return False
    kinds = ConnectionError, TimeoutError, PermissionError, MemoryError
    statuses = "UNAVAILABLE", "DEADLINE_EXCEEDED", "PERMISSION_DENIED", "UNAUTHENTICATED", "RESOURCE_EXHAUSTED"
    from_bucket = type(error).__module__.partition(".")[0] in BUCKET_CLIENTS
    return isinstance(error, kinds) or from_bucket or any(x in str(error) for x in statuses) or passing(error.__cause__)


def optional(module: str, extra: str, setting: str) -> Any:
    """Imports a library that only `setting` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise InputError(f"{setting} needs the {extra} extra of this package. Run: pip install {library}") from error
