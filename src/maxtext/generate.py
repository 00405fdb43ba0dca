"""`python -m maxtext.generate`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.checkpoint.manifest import newest_step
from maxtext.command import run
from maxtext.configs import hub
from maxtext.configs.checks import tokenizer_problem
from maxtext.configs.pyconfig import initialize
from maxtext.configs.schema import Config
from maxtext.errors import InputError


def main(argv: Sequence[Any]) -> None:
    """Prints `prompt` and a continuation, as a sanity check of weights.

    The weights are the newest of run_name, else load_parameters_path, else those of a Hugging Face model_name.

    Example:
      python -m maxtext.generate base.yml model_name=hf://HuggingFaceTB/SmolLM2-135M-Instruct prompt="The sea is"
    """
    config = initialize(argv)
    if problem := tokenizer_problem(config):
        raise InputError(problem)
    weights = _weights(config)

    from maxtext.trainers.sample import complete

    print(complete(config, weights))


def _weights(config: Config) -> str:
    if config.run_name and newest_step(config.checkpoint_dir):
        return str(config.checkpoint_dir)
    if config.load_parameters_path or config.load_full_state_path:
        return config.load_parameters_path or config.load_full_state_path
    if config.run_name:
        raise InputError(f"{config.checkpoint_dir} has no checkpoint. Check run_name, or set load_parameters_path.")
    if hub.names_a_model(config.model_name):
        return config.model_name
    raise InputError("There are no weights to sample from. Set load_parameters_path, or the run_name of a trained run.")


if __name__ == "__main__":
    run(main, sys.argv)
