"""Opens and checks a job's eval_sets and eval_tasks."""

import hashlib

from maxtext.configs.data_checks import tokenizer_problem
from maxtext.configs.derived import named_files
from maxtext.configs.schema import Config
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError
from maxtext.evaluation.sets import EvalSet
from maxtext.evaluation.tasks import EvalTask


def opened(config: Config) -> tuple[Tokenizer | None, dict[str, EvalSet | EvalTask]]:
    """Returns the tokenizer, if the job has one, and each set and task by its name."""
    if (problem := tokenizer_problem(config)) and config.eval_tasks:
        raise InputError(f"eval_tasks has text to tokenize. {problem}")
    tokenizer = None if problem else Tokenizer(config, quiet=True)
    parts: dict[str, EvalSet | EvalTask] = {}
    for name, patterns in named_files("eval_sets", config.eval_sets).items():
        parts[name] = EvalSet(config, name, patterns, tokenizer)
    if tokenizer:
        for name, patterns in named_files("eval_tasks", config.eval_tasks).items():
            parts[name] = EvalTask(config, name, patterns, tokenizer)
    return tokenizer, parts


def fingerprints(parts: dict[str, EvalSet | EvalTask]) -> dict[str, str]:
    """Returns a fingerprint of all that each set or task asks, and of its answers."""
    found = {}
    for name, part in parts.items():
        known = part.bytes if isinstance(part, EvalSet) else [item[2:] for item in part.items]
        digest = hashlib.sha256(repr(known).encode())
        for context, continuation in part.requests:
            digest.update(b"%b|%b|" % (context.tobytes(), continuation.tobytes()))
        found[name] = digest.hexdigest()[:16]
    return found
