"""Converts a multiple-choice task of lm-evaluation-harness into a file for eval_tasks."""

import itertools
import json
import random
from collections.abc import Iterator
from typing import Any

from maxtext.errors import InputError, brief, optional, suggestion
from maxtext.storage import access, atomic
from maxtext.storage.paths import user_path

SEED, FEWSHOT_SEED = 0, 1234  # The harness's defaults, so that it draws the same examples.


def write_task(name: str, path: str, num_fewshot: int | None, limit: int | None, include_path: str | None) -> None:
    """Writes the task's items to a new JSONL file."""
    if access.exists(out := user_path(path)):
        raise InputError(f"{out} exists. Give another path, or remove it.")
    items = [*_items(name, _load_task(name, num_fewshot, limit, include_path))]
    if access.exists(out):
        raise InputError(f"{out} has been written in the meantime. Give another path.")
    atomic.write_file(out, "".join(json.dumps(item) + "\n" for item in items).encode())
    print(f"Wrote {len(items):,} items. Score them with eval_tasks={name}={out}")


def _load_task(name: str, num_fewshot: int | None, limit: int | None, include_path: str | None) -> Any:
    """Returns the harness's task, with its requests built."""
    manager = optional("lm_eval.tasks", "lm-eval", "maxtext write_task").TaskManager(include_path=include_path)
    if name not in manager.all_subtasks:
        if name in manager.all_tasks:
            hint = " It stands for several. Write each by itself."
        else:
            hint = suggestion(name, manager.all_subtasks) or " `lm-eval ls tasks` lists them."
        raise InputError(f"{brief(name)} is not a task of lm-evaluation-harness.{hint}")
    random.seed(SEED)
    try:
        (task,) = manager.load(name)["tasks"].values()
    except Exception as error:  # The datasets library raises many kinds.
        raise InputError(f"The data of {name} cannot be loaded: {brief(error)}. It needs the hub.") from error
    if task.OUTPUT_TYPE != "multiple_choice":
        raise InputError(f"{name} is of the type {task.OUTPUT_TYPE}, not multiple_choice. Use maxtext harness.")
    if num_fewshot and task.get_config("num_fewshot") == 0:
        raise InputError(f"{name} allows no examples. Remove --num_fewshot.")
    if num_fewshot is not None:
        task.set_config(key="num_fewshot", value=num_fewshot)
    task.set_fewshot_seed(seed=FEWSHOT_SEED)
    task.build_all_requests(limit=limit)
    return task


def _items(name: str, task: Any) -> Iterator[dict[str, Any]]:
    """Yields each of the task's questions in the format of eval_tasks."""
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
        if delimiter != " ":
            item["delimiter"] = delimiter
        yield item
