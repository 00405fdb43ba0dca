"""Opens and checks a job's eval_sets and eval_tasks. This needs no JAX."""

from maxtext.configs.data_checks import tokenizer_problem
from maxtext.configs.data_settings import named_files
from maxtext.configs.schema import Config
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError
from maxtext.evaluation.fingerprints import of_requests
from maxtext.evaluation.sets import EvalSet
from maxtext.evaluation.tasks import EvalTask


def open_sets_and_tasks(config: Config) -> dict[str, EvalSet | EvalTask]:
    """Reads and tokenizes each set and task, and returns them by name."""
    problem = tokenizer_problem(config)
    if problem and config.eval_tasks:
        raise InputError(f"eval_tasks has text to tokenize. {problem}")
    tokenizer = None if problem else Tokenizer(config, quiet=True)
    sources: dict[str, EvalSet | EvalTask] = {}
    for name, patterns in named_files("eval_sets", config.eval_sets).items():
        sources[name] = EvalSet(config, name, patterns, tokenizer)
    if tokenizer:
        for name, patterns in named_files("eval_tasks", config.eval_tasks).items():
            sources[name] = EvalTask(config, name, patterns, tokenizer)
    return sources


def fingerprints(sources: dict[str, EvalSet | EvalTask]) -> dict[str, str]:
    """Returns the fingerprint of each set and task, by name."""
    return {name: of_requests(source) for name, source in sources.items()}
