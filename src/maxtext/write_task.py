"""The arguments of `maxtext write_task`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import POSITIVE_INTEGER, Parser, number
from maxtext.command import run
from maxtext.tools.write_task import write_task


def main(argv: Sequence[Any]) -> None:
    """Writes a multiple-choice task of lm-evaluation-harness as a file for eval_tasks, which then needs no network.

    The options are the harness's. The contexts are its own prompts, with their few-shot examples. OUT must be new.

    Example:
      python -m maxtext.write_task arc_easy arc_easy.jsonl --num_fewshot 5
    """
    parser = Parser("write_task", main, takes_config=False)
    parser.add_argument("task", metavar="TASK", help="the task's name in the harness")
    parser.add_argument("out", metavar="OUT.jsonl", help="a new file")
    count = number(int, lambda value: value >= 0, "a whole number, 0 or more")
    parser.add_key("num_fewshot", metavar="N", type=count, help="the number of examples in each context")
    parser.add_key("limit", metavar="N", type=POSITIVE_INTEGER, help="write only the first N items")
    parser.add_key("include_path", metavar="FOLDER", help="a folder of further tasks")
    options = parser.parse(argv)
    write_task(options.task, options.out, options.num_fewshot, options.limit, options.include_path)


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
