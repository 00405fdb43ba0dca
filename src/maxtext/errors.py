"""Defines the errors with which a command ends early, and prints notes and warnings."""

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
# These libraries' errors need not be OSErrors. s3fs raises OSErrors that have one of theirs as the cause.
BUCKET_CLIENTS = ("aiobotocore", "aiohttp", "botocore", "gcsfs", "google.api_core", "google.auth", "requests", "s3fs")
# What a network file system or a mounted bucket reports when it has no answer.
TRANSIENT_ERRNOS = "EIO ESTALE EBUSY EAGAIN ENOTCONN EREMOTEIO ENETDOWN ENETUNREACH EHOSTDOWN EHOSTUNREACH"
# How TensorStore, which gives only text, reports such faults, and how gcsfs reports a 403.
TRANSIENT_TEXT = re.compile(
    r"UNAVAILABLE|DEADLINE_EXCEEDED|UNAUTHENTICATED|ABORTED|^Forbidden|http_response_code='(?!404|416)[45]\d\d'"
    r"|CURL error|Input/output error|Stale file handle|Transport endpoint is not connected"
)


class CommandError(Exception):
    """Carries a message for the user and an exit code. The command line shows no traceback for it."""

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
    """Reports a setting or file that cannot be used. The message names it, and the fix."""

    exit_code = 2


class RunError(CommandError, RuntimeError):
    """Reports that a run failed although its input was good."""


class Damaged(InputError):
    """Reports a checkpoint that cannot be read, so that the caller can try an earlier one."""


class Unavailable(RunError):
    """Reports a transient fault, such as a store that does not answer. Restarting the job can fix it."""

    exit_code = LOST_PEER


START_AGAIN = "Start the job again, and if this lasts, check the store and your credentials."


class SaveFailed(Unavailable):
    """Reports that one attempt to save a checkpoint failed, and that another may work."""


class Corrupted(Unavailable):
    """Reports that replicas of an array differ. That state is never saved, so a restart resumes from a good one."""


class Diverged(RunError):
    """Reports a metric that is not finite, or a spike that no rewind has cured. A sweep records that as a result."""


class DataRanOut(RunError):
    """Reports that the training data has ended. The state is still valid, and is saved."""


class Stopped(CommandError):
    """Reports that a signal or a request ended the run."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


class StopRequested(Stopped):
    """Reports that `maxtext control` ended the run. Its exit code is 0, the only one that no launcher restarts."""

    def __init__(self, message: str) -> None:
        super().__init__(0, message)
        self.exit_code = 0


silent = threading.Event()  # Set on every host but the first.


def note(message: str) -> None:
    if not silent.is_set():
        print(f"note: {redacted(message)}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    if not silent.is_set():
        print(f"warning: {redacted(message)}", file=sys.stderr, flush=True)


@contextmanager
def quietly() -> Iterator[None]:
    """Suppresses notes and warnings, for repeated work that has already printed them."""
    was_silent = silent.is_set()
    silent.set()
    try:
        yield
    finally:
        if not was_silent:
            silent.clear()


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known word, or an empty string if none is near."""
    near = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def brief(value: object, limit: int = 200) -> str:
    """Returns the value on one line, shortened to fit in a message."""
    text = " ".join(str(value).split())
    return text if len(text) <= limit else text[:limit] + "..."


@contextmanager
def accessing(what: object) -> Iterator[None]:
    """Turns a failure to read or write a user's file into an error that starts with `what`.

    The error is `Unavailable` if the failure is retryable, and otherwise an `InputError`.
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
    """Describes a library's error in a few words, without TensorStore's source locations and specs."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):  # The reason follows paths, which can be long.
        return os.strerror(int(code[1]))
    text = getattr(error, "strerror", None) or re.split(r" \[\w[\w ]*=", str(error))[0]
    return brief(text).rstrip(".") or type(error).__name__


def is_retryable(error: BaseException | None) -> bool:
    """Returns whether the same call may work later.

    A bucket's 403 is retryable, as tokens expire and permissions take time to propagate.
    """
    if error is None or isinstance(error, FileNotFoundError | FileExistsError | InputError):
        return False
    if isinstance(error, Unavailable | ConnectionError | TimeoutError):
        return True
    if _from_bucket(error):
        return type(error).__name__ not in ("NoCredentialsError", "DefaultCredentialsError", "ParamValidationError")
    by_number = errno.errorcode.get(getattr(error, "errno", 0)) in TRANSIENT_ERRNOS.split()
    return by_number or bool(TRANSIENT_TEXT.search(str(error))) or is_retryable(error.__cause__)


def is_transient(error: BaseException | None) -> bool:
    """Returns whether a failed read is the environment's fault, and so is no evidence that the data is damaged."""
    if error is None:
        return False
    refused = "PERMISSION_DENIED", "RESOURCE_EXHAUSTED"
    is_refused = isinstance(error, PermissionError | MemoryError) or any(status in str(error) for status in refused)
    return is_refused or is_retryable(error) or _from_bucket(error) or is_transient(error.__cause__)


def out_of_memory(error: BaseException) -> bool:
    """Returns whether an error means that memory ran out, including when a program's input could not be allocated."""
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
