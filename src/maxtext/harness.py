"""The arguments of `maxtext harness`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import Parser
from maxtext.command import run
from maxtext.tools.harness import run_harness


def main(argv: Sequence[Any]) -> None:
    """Runs lm-evaluation-harness with this trainer's backend. All arguments are those of `lm-eval run`.

    --model_args takes keys as `maxtext eval` does, and config=FILE.yml. --batch_size prompts generate together.

    Example:
      python -m maxtext.harness --model_args load_parameters_path=maxtext_output/first --tasks arc_easy,gsm8k
    """
    parser = Parser("harness", main, takes_config=False)
    parser.usage = "maxtext harness [options of lm-eval run]"
    parser.exit_if_help_is_asked(argv)
    words = [str(word) for word in argv[1:]]
    run_harness(words[1:] if words[:1] == ["run"] else words)


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
