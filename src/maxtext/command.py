"""Runs a `main(argv)` as a shell command: messages without tracebacks, signals and exit codes."""

import gc
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NoReturn

from maxtext import registry
from maxtext.errors import CommandError, Stopped, Unavailable, cause, out_of_memory
from maxtext.redaction import without_secrets

GC_THRESHOLD = 50_000  # Importing and tracing make many objects that live on.
owns_process = threading.Event()  # Not set in a program that calls a `main`.


def run(main: Callable[[Sequence[str]], object], argv: Sequence[str], takes_config: bool = True) -> NoReturn:
    """Calls `main`, and exits with the code for its outcome."""
    owns_process.set()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding can lack a character of a user's text.
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(GC_THRESHOLD)
    # Until training starts there is nothing to save. The loop then installs its own handlers.
    signal.signal(signal.SIGTERM, _terminate)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    try:
        with registry.plugin_errors():
            main(without_secrets(argv, takes_config))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # A pager or head has stopped reading.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except CommandError as error:
        print(f"{'stopped' if isinstance(error, Stopped) else 'error'}: {error}", file=sys.stderr)
        if isinstance(error, Unavailable):  # Threads may still wait for the store, and Python would wait for them.
            sys.stdout.flush()
            os._exit(error.exit_code)
        sys.exit(error.exit_code)
    except Exception as error:
        if not out_of_memory(error):
            raise
        sys.exit(f"error: The job does not fit: {cause(error)}. Use a smaller model, or more memory.")
    sys.exit(0)


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    """Handles SIGTERM by raising SystemExit where it can, so that partial files and leases are removed."""
    # An extension module that is loading would swallow it, or abort. Orbax's reads would outlive their event loop.
    modules = {each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)}
    if modules & {"importlib._bootstrap", "asyncio.runners", "asyncio.base_events"}:
        os._exit(128 + number)
    # Python drops it too, in a finalizer or in JAX's callback for garbage collection. Then the signal comes again.
    sys.unraisablehook = lambda _: None  # It would print the dropped exception's traceback.
    again = threading.Timer(5, os.kill, (os.getpid(), number))
    again.daemon = True
    again.start()
    sys.exit(128 + number)
