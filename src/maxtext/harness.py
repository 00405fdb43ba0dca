"""`python -m maxtext.harness`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.command import run
from maxtext.errors import InputError, brief, optional


def main(argv: Sequence[Any]) -> None:
    """Runs lm-evaluation-harness with this trainer's backend. All arguments are those of `lm-eval run`.

    --model_args takes keys as `maxtext eval` does, and config=FILE.yml. --batch_size prompts generate together.

    Example:
      python -m maxtext.harness --model_args load_parameters_path=maxtext_output/first --tasks arc_easy,gsm8k
    """
    command = optional("lm_eval.__main__", "lm-eval", "maxtext harness")

    import maxtext.trainers.lm_eval_backend  # noqa: F401

    words, ours = [*map(str, argv[1:])], sys.argv
    sys.argv = ["lm-eval", "run", "--model", "maxtext", *words[words[:1] == ["run"] :]]
    try:
        command.cli_evaluate()
    except (ValueError, NotImplementedError, FileNotFoundError) as error:  # How the harness refuses its arguments.
        raise InputError(f"lm-evaluation-harness: {brief(error, 300)}") from error
    finally:
        sys.argv = ours


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
