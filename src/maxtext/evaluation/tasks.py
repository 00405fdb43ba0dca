"""Reads the multiple-choice tasks of eval_tasks, adds few-shot examples, and computes their metrics."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data.readers import paths
from maxtext.data.readers.documents import json_problem
from maxtext.data.readers.files import opened
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError, brief, warn
from maxtext.evaluation import requests
from maxtext.storage.text import parse_json

MAX_CHARACTERS = 2**28
FEWEST_ITEMS = 30  # A task with fewer gets a warning.
EXAMPLE = '{"context": "The sky is", "choices": ["blue", "green"], "answer": 0}'


class TaskItem(NamedTuple):
    """One multiple-choice question."""

    where: str  # Its file and line, for messages.
    contexts: list[str]  # One for each choice.
    choices: list[str]
    answer: int
    delimiter: str

    @property
    def as_example(self) -> str:
        """The question with its answer, as a few-shot example."""
        return f"{self.contexts[self.answer]}{self.delimiter}{self.choices[self.answer]}\n\n"


class EvalTask:
    """One of eval_tasks, with a request for each choice of each item."""

    def __init__(self, config: Data, name: str, patterns: str, tokenizer: Tokenizer) -> None:
        self.name, self.items, shots = name, list(items(patterns)), config.eval_num_fewshot
        if len(self.items) <= shots:
            need = f"eval_num_fewshot={shots} needs more" if shots else f"Each line must be like {EXAMPLE}"
            raise InputError(f"eval_tasks: {name}={patterns} has {len(self.items)} item(s). {need}.")
        pairs = []
        for number, item in enumerate(self.items):
            others = [other.as_example for at, other in enumerate(self.items[: shots + 1]) if at != number]
            examples = "".join(others[:shots])
            for context, choice in zip(item.contexts, item.choices, strict=True):
                pairs.append((examples + context, item.delimiter + choice))
        self.requests = requests.from_pairs(tokenizer, pairs)
        owners = (item for item in self.items for _ in item.choices)
        for item, request in zip(owners, self.requests, strict=True):
            if not len(request.continuation):
                raise InputError(f"{item.where} has a choice that adds no token to its context. Change one of them.")
            if request.size > config.max_target_length:
                fix = "lower eval_num_fewshot" if shots else "cut the item"
                raise InputError(
                    f"{item.where} needs a sequence of {request.size:,} tokens, and max_target_length is "
                    f"{config.max_target_length:,}. Raise that, or {fix}."
                )
        self._warn_of_weak_items()

    def metrics(self, totals: np.ndarray, lasts: np.ndarray) -> dict[str, float]:
        """Returns the task's metrics and their standard errors, given the log-likelihood of each request."""
        scores, starts = [], itertools.accumulate((len(item.choices) for item in self.items), initial=0)
        for item, start in zip(self.items, starts, strict=False):
            by_choice = totals[start : start + len(item.choices)]
            normalised = by_choice / [len(choice) for choice in item.choices]
            context = item.contexts[item.answer]  # White space at its end is scored with the choice.
            size = len((context[len(context.rstrip()) :] + item.delimiter + item.choices[item.answer]).encode())
            bits = -by_choice[item.answer] / math.log(2) / size
            scores.append((by_choice.argmax() == item.answer, normalised.argmax() == item.answer, bits))
        record: dict[str, float] = {}
        for name, values in zip(("acc", "acc_norm", "answer_bits_per_byte"), np.array(scores, float).T, strict=True):
            error = values.std(ddof=1) / math.sqrt(len(values)) if len(values) > 1 else 0
            record |= {name: values.mean(), f"{name}_stderr": error}
        return record

    def _warn_of_weak_items(self) -> None:
        count, answers = len(self.items), Counter(item.answer for item in self.items)
        if count < FEWEST_ITEMS:
            warn(f"the task {self.name} has only {count} item(s), so its accuracy is mostly noise")
        elif len(answers) == 1 and 0 in answers:
            warn(f"every answer of the task {self.name} is the first choice, which also wins a tie")
        pairs = [(item, list(zip(item.contexts, item.choices, strict=True))) for item in self.items]
        if twice := [item for item, options in pairs if options.count(options[item.answer]) > 1]:
            warn(f"{twice[0].where} has its answer twice among its choices ({len(twice)} such item(s) in all)")
        if spaced := [item for item in self.items if item.delimiter == " " and any(x[0] == " " for x in item.choices)]:
            warn(f"{spaced[0].where} has a choice that starts with a space, so two spaces come before it")


def items(patterns: str) -> Iterator[TaskItem]:
    """Yields the checked items of all files that match."""
    for path in paths.expand("eval_tasks", patterns):
        with opened(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
            if len(text) > MAX_CHARACTERS:
                raise InputError(f"{path} has over {MAX_CHARACTERS:,} characters, the limit for a task.")
        for number, line in enumerate(text.split("\n"), start=1):
            if line.strip():
                yield _parse_item(line, f"{path}, line {number},")


def _parse_item(line: str, where: str) -> TaskItem:
    try:
        fields = parse_json(line)
    except ValueError as error:
        problem = json_problem(error)
        raise InputError(f"{where} is not valid JSON ({problem}). Each line must be like {EXAMPLE}.") from error
    for name in ("context", "choices", "answer"):
        if not isinstance(fields, dict) or name not in fields:
            raise InputError(f"{where} has no field {name!r}. Each line must be like {EXAMPLE}.")
    context, choices, answer = fields["context"], fields["choices"], fields["answer"]
    if not _are_texts(choices) or len(choices) < 2 or not all(choices):
        raise InputError(f"{where} has the choices {brief(choices, 60)}. Give a list of two or more texts, none empty.")
    contexts = context if isinstance(context, list) else [context] * len(choices)
    if not _are_texts(contexts) or len(contexts) != len(choices):
        raise InputError(f"{where} has the context {brief(context, 60)}. Give a text, or one for each choice.")
    if type(answer) is not int or not 0 <= answer < len(choices):
        raise InputError(
            f"{where} has the answer {brief(repr(answer), 40)}. Give an index from 0 to {len(choices) - 1}."
        )
    delimiter = fields.get("delimiter", " ")
    if not _are_texts([delimiter]):
        raise InputError(f"{where} has the delimiter {brief(delimiter, 40)}. Give a text.")
    return TaskItem(where, contexts, choices, answer, delimiter)


def _are_texts(values: Any) -> bool:
    """Returns whether this is a list of strings without half a surrogate pair, which JSON can spell."""
    return isinstance(values, list) and all(
        isinstance(value, str) and value == value.encode(errors="replace").decode() for value in values
    )
