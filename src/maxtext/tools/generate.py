"""Checks the settings of `generate` before it imports JAX, and samples text."""

from collections.abc import Sequence
from typing import Any

from maxtext.checkpoint import weights_source
from maxtext.configs.data_checks import tokenizer_problem
from maxtext.errors import InputError
from maxtext.resume import tokenization


def generate(argv: Sequence[Any]) -> str:
    """Returns the text that the model generates for the prompt of the config in `argv`."""
    config, weights = weights_source.configured(argv, run_first=True)
    if problem := tokenizer_problem(config):
        raise InputError(problem)
    tokenization.check_reading(config, weights, generates=True)

    from maxtext.tools.sample import complete

    return complete(config, weights)
