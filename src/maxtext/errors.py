"""The ways in which a command ends early, and the notes that it prints on the way."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CommandError(Exception):
    """A message for the user and an exit code. The command line shows no traceback for it."""

    exit_code = 1


class InputError(CommandError, ValueError):
    """A setting or file that cannot be used. The message names it, and the fix."""

    exit_code = 2


class RunError(CommandError, RuntimeError):
    """The input was good, but the run failed."""


class Stopped(CommandError):
    """A signal ended the run."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def note(message: str) -> None:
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
