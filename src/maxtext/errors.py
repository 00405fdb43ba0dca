"""The ways in which a command ends early, and the notes that it prints on the way."""

import difflib
import errno
import importlib
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from maxtext.redaction import redacted

LOST_PEER = 42  # An exit code after which XPK starts the job again.
# Their failures need not be OSErrors, and s3fs's have one of them as their cause.
BUCKET_CLIENTS = ("aiobotocore", "aiohttp", "botocore", "gcsfs", "google.api_core", "google.auth", "requests", "s3fs")
# What a network file system or a mounted bucket reports when it has no answer.
PASSING_ERRNOS = "EIO ESTALE EBUSY EAGAIN ENOTCONN EREMOTEIO ENETDOWN ENETUNREACH EHOSTDOWN EHOSTUNREACH"
# The same from TensorStore, which gives only text, and gcsfs's word for a 403.
PASSING_TEXT = re.compile(
    r"UNAVAILABLE|DEADLINE_EXCEEDED|UNAUTHENTICATED|ABORTED|^Forbidden|http_response_code='(?!404|416)[45]\d\d'"
    r"|CURL error|Input/output error|Stale file handle|Transport endpoint is not connected"
)


class CommandError(Exception):
    """A message for the user and an exit code. The command line shows no traceback for it."""

    exit_code = 1
    advice = ""

    def __init__(self, problem: str = "", advice: str = "") -> None:
        """A caller that handles the error can show `problem` alone. With `advice`, it ends without a full stop."""
        super().__init__(problem)
        self.advice = advice

    @property
    def problem(self) -> str:
        """Returns the message without its advice."""
        return redacted(super().__str__())

    def __str__(self) -> str:
        return f"{self.problem}. {redacted(self.advice)}" if self.advice else self.problem


class InputError(CommandError, ValueError):
    """A setting or file that cannot be used. The message names it, and the fix."""

    exit_code = 2


class RunError(CommandError, RuntimeError):
    """The input was good, but the run failed."""


class Damaged(InputError):
    """A checkpoint that cannot be read, so that an earlier one may serve."""


class Unavailable(RunError):
    """A fault that may pass, such as a store that gives no answer. A restart can cure it."""

    exit_code = LOST_PEER


START_AGAIN = "Start the job again, and if this lasts, check the store and your credentials."


class SaveFailed(Unavailable):
    """One attempt to save failed, and another may work."""


class Diverged(RunError):
    """A metric is not finite. To a sweep, that is a result."""


class DataRanOut(RunError):
    """The state is good, and is saved."""


class Stopped(CommandError):
    """A signal ended the run."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


silent = threading.Event()  # Set on every host but the first.


def note(message: str) -> None:
    if not silent.is_set():
        print(f"note: {redacted(message)}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    if not silent.is_set():
        print(f"warning: {redacted(message)}", file=sys.stderr, flush=True)


@contextmanager
def quietly() -> Iterator[None]:
    """Drops notes and warnings, for a second look at something that has them said elsewhere."""
    was_silent = silent.is_set()
    silent.set()
    try:
        yield
    finally:
        if not was_silent:
            silent.clear()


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
    """Turns a failure to read or write a user's file into an error that starts with `what`.

    That is `Unavailable` if the failure may pass, and otherwise an InputError.
    """
    try:
        yield
    except CommandError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{what} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except Exception as error:
        if is_retryable(error):
            raise Unavailable(f"{what}: {cause(error)}", START_AGAIN) from error
        if isinstance(error, OSError | EOFError):
            raise InputError(f"{what}: {cause(error)}. Check the path.") from error
        if _from_bucket(error):
            raise InputError(f"{what}: {cause(error)}. Check the bucket and your credentials.") from error
        raise


def cause(error: BaseException) -> str:
    """A library's error in a few words, without TensorStore's source locations and specs."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):  # The reason follows paths, which can be long.
        return os.strerror(int(code[1]))
    text = getattr(error, "strerror", None) or re.split(r" \[\w[\w ]*=", str(error))[0]
    return brief(text).rstrip(".") or type(error).__name__


def is_retryable(error: BaseException | None) -> bool:
    """Whether the same call may work later. A bucket's 403 may: tokens expire, and permissions take time to spread."""
    if error is None or isinstance(error, FileNotFoundError | FileExistsError | InputError):
        return False
    if isinstance(error, Unavailable | ConnectionError | TimeoutError):
        return True
    if _from_bucket(error):
        return type(error).__name__ not in ("NoCredentialsError", "DefaultCredentialsError", "ParamValidationError")
    by_number = errno.errorcode.get(getattr(error, "errno", 0)) in PASSING_ERRNOS.split()
    return by_number or bool(PASSING_TEXT.search(str(error))) or is_retryable(error.__cause__)


def is_transient(error: BaseException | None) -> bool:
    """Whether a failure to read says nothing about what was read."""
    if error is None:
        return False
    refused = "PERMISSION_DENIED", "RESOURCE_EXHAUSTED"
    here = isinstance(error, PermissionError | MemoryError) or any(status in str(error) for status in refused)
    return here or is_retryable(error) or _from_bucket(error) or is_transient(error.__cause__)


def out_of_memory(error: BaseException) -> bool:
    """A program whose input could not be allocated reports that under another status."""
    return isinstance(error, MemoryError) or bool(re.search("RESOURCE_EXHAUSTED|Out of memory allocating", str(error)))


def _from_bucket(error: BaseException) -> bool:
    return type(error).__module__.startswith(BUCKET_CLIENTS)


def optional(module: str, extra: str, setting: str) -> Any:
    """Imports a library that only `setting` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise InputError(f"{setting} needs the {extra} extra of this package. Run: pip install {library}") from error
