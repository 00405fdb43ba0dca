"""`python -m maxtext.write_task`."""

import argparse
import itertools
import json
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from maxtext.command import run
from maxtext.configs.files import user_path
from maxtext.errors import InputError, accessing, brief, optional, suggestion
from maxtext.storage import access, buckets

SEED, FEWSHOT_SEED = 0, 1234  # The harness's defaults, so that it draws the same examples.


def main(argv: Sequence[Any]) -> None:
    """Writes a multiple-choice task of lm-evaluation-harness as a file for eval_tasks, which then needs no network.

    usage: write_task TASK OUT.jsonl [--num_fewshot N] [--limit N] [--include_path FOLDER]

    The options are the harness's. The contexts are its own prompts, with their few-shot examples. OUT must be new.

    Example:
      python -m maxtext.write_task arc_easy arc_easy.jsonl --num_fewshot 5
    """
    parser = argparse.ArgumentParser(prog="maxtext write_task", add_help=False)
    parser.add_argument("task", metavar="TASK")
    parser.add_argument("out", metavar="OUT.jsonl")
    for name, kind in (("num_fewshot", int), ("limit", int), ("include_path", str)):
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", type=kind)
    options = parser.parse_args([*map(str, argv[1:])])
    if (options.num_fewshot or 0) < 0 or (options.limit is not None and options.limit < 1):
        raise InputError("--num_fewshot must be 0 or more, and --limit 1 or more.")
    if access.exists(out := user_path(options.out)):
        raise InputError(f"{out} exists. Give another path, or remove it.")
    items = [*_items(options.task, _built(options))]
    if access.exists(out):
        raise InputError(f"{out} has been written in the meantime. Give another path.")
    with accessing(out), buckets.written_whole(out) as draft:
        draft.write_bytes("".join(json.dumps(item) + "\n" for item in items).encode())
    print(f"Wrote {len(items):,} items. Score them with eval_tasks={options.task}={out}")


def _built(options: argparse.Namespace) -> Any:
    """The task, with its requests."""
    manager = optional("lm_eval.tasks", "lm-eval", "maxtext write_task").TaskManager(include_path=options.include_path)
    if options.task not in manager.all_subtasks:
        several = " It stands for several. Write each by itself." * (options.task in manager.all_tasks)
        hint = several or suggestion(options.task, manager.all_subtasks) or " `lm-eval ls tasks` lists them."
        raise InputError(f"{brief(options.task)} is not a task of lm-evaluation-harness.{hint}")
    random.seed(SEED)
    try:
        (task,) = manager.load(options.task)["tasks"].values()
    except Exception as error:  # The datasets library raises many kinds.
        raise InputError(f"The data of {options.task} cannot be loaded: {brief(error)}. It needs the hub.") from error
    if task.OUTPUT_TYPE != "multiple_choice":
        raise InputError(f"{options.task} is of the type {task.OUTPUT_TYPE}, not multiple_choice. Use maxtext harness.")
    if options.num_fewshot and task.get_config("num_fewshot") == 0:
        raise InputError(f"{options.task} allows no examples. Remove --num_fewshot.")
    if options.num_fewshot is not None:
        task.set_config(key="num_fewshot", value=options.num_fewshot)
    task.set_fewshot_seed(seed=FEWSHOT_SEED)
    task.build_all_requests(limit=options.limit)
    return task


def _items(name: str, task: Any) -> Iterator[dict[str, Any]]:
    delimiter = task.config.target_delimiter
    for number, group in itertools.groupby(task.instances, key=lambda instance: instance.doc_id):
        instances = list(group)
        options = task.doc_to_choice(record := instances[0].doc)
        contexts, continuations = zip(*(instance.args for instance in instances[: len(options)]), strict=True)
        answer = task.doc_to_text(record) if task.multiple_input else task.doc_to_target(record)
        answer = options.index(answer) if isinstance(answer, str) and answer in options else answer
        if not isinstance(answer, int) or not 0 <= answer < len(options):
            raise InputError(
                f"Item {number} of {name} has no one right choice, but {brief(answer)}. Use maxtext harness."
            )
        item = {
            "context": list(contexts) if task.multiple_input else contexts[0],
            "choices": [text.removeprefix(delimiter) for text in continuations],
            "answer": int(answer),
        }
        yield item | ({} if delimiter == " " else {"delimiter": delimiter})


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
