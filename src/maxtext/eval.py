"""The arguments of `maxtext eval`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import settings_of
from maxtext.command import run
from maxtext.tools.evaluate import evaluate


def main(argv: Sequence[Any]) -> None:
    """Scores weights on eval_sets and eval_tasks, and on any held-out data that the config names.

    The weights are load_parameters_path, else the newest of run_name, else those of a Hugging Face model_name.
    A load_parameters_path in a config file is where that run began, so run_name comes before it.
    One of our checkpoints brings its model, tokenizer, chat template and masks. eval_every_checkpoint=true scores all
    of a run's that are not yet done, into its metrics_file and TensorBoard. report_file=FILE.json gets the scores of
    the newest.

    Example:
      python -m maxtext.eval base.yml load_parameters_path=maxtext_output/first eval_sets=web=web.jsonl \\
        eval_tasks=quiz=quiz.jsonl
    """
    evaluate(settings_of("eval", main, argv))


if __name__ == "__main__":
    run(main, sys.argv)
