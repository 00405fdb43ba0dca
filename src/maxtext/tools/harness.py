"""Runs lm-evaluation-harness with this trainer as its model."""

import sys
from collections.abc import Sequence

from maxtext.errors import InputError, brief, optional


def run_harness(arguments: Sequence[str]) -> None:
    """Calls the harness's own command line, with the arguments of `lm-eval run`."""
    command = optional("lm_eval.__main__", "lm-eval", "maxtext harness")

    import maxtext.trainers.lm_eval_backend  # noqa: F401

    original_argv = sys.argv
    sys.argv = ["lm-eval", "run", "--model", "maxtext", *arguments]
    try:
        command.cli_evaluate()
    except (ValueError, NotImplementedError, FileNotFoundError) as error:  # How the harness refuses its arguments.
        raise InputError(f"lm-evaluation-harness: {brief(error, 300)}") from error
    finally:
        sys.argv = original_argv
