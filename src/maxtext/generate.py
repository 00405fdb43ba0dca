"""The arguments of `maxtext generate`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import settings_of
from maxtext.command import run
from maxtext.tools.generate import generate


def main(argv: Sequence[Any]) -> None:
    """Prints `prompt` and a continuation, as a sanity check of weights.

    The weights are the newest of run_name, else load_parameters_path, else those of a Hugging Face model_name.
    One of our checkpoints brings its model, tokenizer and chat template.
    With apply_chat_template=true, the prompt is a user's message, and only the answer is printed.

    Example:
      python -m maxtext.generate base.yml model_name=hf://HuggingFaceTB/SmolLM2-135M-Instruct prompt="The sea is"
    """
    print(generate(settings_of("generate", main, argv)))


if __name__ == "__main__":
    run(main, sys.argv)
