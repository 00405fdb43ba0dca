"""`python -m maxtext.generate`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.checkpoint import weights_source
from maxtext.command import run
from maxtext.configs.data_checks import tokenizer_problem
from maxtext.continuing import tokenization
from maxtext.errors import InputError


def main(argv: Sequence[Any]) -> None:
    """Prints `prompt` and a continuation, as a sanity check of weights.

    The weights are the newest of run_name, else load_parameters_path, else those of a Hugging Face model_name.
    One of our checkpoints brings its model, tokenizer and chat template.
    With apply_chat_template=true, the prompt is a user's message, and only the answer is printed.

    Example:
      python -m maxtext.generate base.yml model_name=hf://HuggingFaceTB/SmolLM2-135M-Instruct prompt="The sea is"
    """
    config, weights = weights_source.configured(argv, run_first=True)
    if problem := tokenizer_problem(config):
        raise InputError(problem)
    tokenization.check_reading(config, weights, generates=True)

    from maxtext.evaluation.sample import complete

    print(complete(config, weights))


if __name__ == "__main__":
    run(main, sys.argv)
