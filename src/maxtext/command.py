"""Runs a `main(argv)` as a shell command: help, messages without tracebacks, and exit codes."""

import inspect
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from maxtext.configs.files import CONFIGS
from maxtext.errors import CommandError, Stopped

ARGUMENTS = """
Arguments are an optional YAML file, then key=value pairs. M_KEY=value in the environment sets a key too.
base.yml lists every key with its default: {base}

Exit codes: 0 finished, 1 failed, 2 bad input, 143 stopped by SIGTERM."""


def run(main: Callable[[Sequence[str]], object], argv: Sequence[str], takes_config: bool = True) -> NoReturn:
    """Exits with the command's code. The help is the docstring of `main`."""
    if {"-h", "--help"} & set(argv[1:]):
        print(inspect.getdoc(main), ARGUMENTS.format(base=CONFIGS / "base.yml") if takes_config else "", sep="\n")
        sys.exit(0)
    # Until training starts there is nothing to save. The loop then installs its own handler.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        main(argv)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except CommandError as error:
        print(f"{'stopped' if isinstance(error, Stopped) else 'error'}: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    sys.exit(0)
