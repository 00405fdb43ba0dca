"""The command-line parser that every command uses."""

import argparse
import inspect
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from maxtext.configs.files import CONFIGS
from maxtext.configs.schema import Config
from maxtext.errors import InputError, brief, suggestion

SETTINGS_HELP = f"""\
Arguments are an optional YAML file, then key=value pairs. M_KEY=value in the environment sets a key too.
base.yml lists every key with its default: {CONFIGS / "base.yml"}

Exit codes: 0 finished, 1 failed, 2 bad input, 143 stopped by SIGTERM, 42 a fault that a restart can cure."""


class Parser(argparse.ArgumentParser):
    """Parses one command's arguments in any order, and raises an InputError for a mistake.

    The help starts with the docstring of `main`. With `takes_config`, the config file and the key=value arguments are
    returned as `settings`, for the config loader to check. Otherwise the command declares its positional arguments.
    """

    def __init__(self, command: str, main: Callable[..., object], takes_config: bool = True) -> None:
        super().__init__(
            prog=f"maxtext {command}".rstrip(),
            usage="%(prog)s [CONFIG.yml] [key=value ...] [options]" if takes_config else None,
            description=inspect.getdoc(main),
            epilog=SETTINGS_HELP if takes_config else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
            allow_abbrev=False,
        )
        self.takes_config = takes_config
        self._keys: list[str] = []
        self._separator: str | None = None

    def add_key(self, key: str, **options: Any) -> None:
        """Adds an option that can be written as --some-key VALUE, --some_key VALUE or some_key=VALUE."""
        self._keys.append(key)
        spellings = dict.fromkeys([f"--{key.replace('_', '-')}", f"--{key}"])
        self.add_argument(*spellings, **options)

    def pass_through_after(self, separator: str) -> None:
        """Leaves the words after `separator` unparsed, as `passed_through`. That is None without the separator."""
        self._separator = separator

    def parse(self, argv: Sequence[Any]) -> argparse.Namespace:
        """Returns the values of the arguments, of which the first is the program's name and is ignored."""
        self.exit_if_help_is_asked(argv)
        words, passed_through = [str(word) for word in argv[1:]], None
        if self._separator in words:
            position = words.index(self._separator)
            words, passed_through = words[:position], words[position + 1 :]
        prefixes = tuple(f"{key}=" for key in self._keys)
        words = [f"--{word}" if word.startswith(prefixes) else word for word in words]

        if self.takes_config:
            values, settings = self.parse_known_args(words)
            self._check_settings(settings)
            values.settings = settings
        else:
            values, unknown = self.parse_known_intermixed_args(words)
            if unknown:
                self._refuse(unknown[0])
        values.passed_through = passed_through
        return values

    def exit_if_help_is_asked(self, argv: Sequence[Any]) -> None:
        """Prints the help and exits if -h or --help is anywhere on the line, whatever else is wrong with it."""
        if {"-h", "--help"} & {str(word) for word in argv[1:]}:
            print(self.format_help(), end="", flush=True)
            sys.exit(0)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{brief(message, 400).rstrip('.')}. See {self.prog} --help.")

    def _check_settings(self, settings: Sequence[str]) -> None:
        """Refuses unknown options. A key that was written with dashes is left to the config loader's better message."""
        if not self._option_string_actions:
            return
        for word in settings:
            key = word.partition("=")[0].lstrip("-").replace("-", "_")
            if word.startswith("-") and key not in Config.model_fields:
                self._refuse(word)

    def _refuse(self, word: str) -> NoReturn:
        shown = re.sub(r"=.*", "=...", word, flags=re.DOTALL)  # A value can be a secret.
        known = list(self._option_string_actions)
        if self._separator:
            known.append(self._separator)
        message = f"unrecognized argument {brief(shown)}."
        if word.startswith("-"):
            message += suggestion(word.partition("=")[0], known)
        if self._separator == "--":
            message += " Options for another program follow a lone --."
        raise InputError(f"{message} See {self.prog} --help.")


def settings_of(command: str, main: Callable[..., object], argv: Sequence[Any]) -> list[Any]:
    """Parses a command that takes only a config, and returns the `argv` for the config loader."""
    return [None, *Parser(command, main).parse(argv).settings]


def number(kind: type[int] | type[float], accepts: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    """Returns an argparse type for finite numbers. `wanted` describes those that `accepts` takes."""

    def convert(text: str) -> float:
        try:
            value = kind(text)
            if math.isfinite(value) and accepts(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"{brief(text)} must be {wanted}")

    return convert


POSITIVE_INTEGER = number(int, lambda value: value >= 1, "a whole number, 1 or more")
POSITIVE_NUMBER = number(float, lambda value: value > 0, "a number above 0")
