"""Fingerprints of evaluation data. Checkpoints and run records store them, with these names. This needs no JAX."""

import hashlib

from maxtext.data.loader import Loader
from maxtext.evaluation.perplexity_sets import PerplexitySets
from maxtext.evaluation.sets import EvalSet
from maxtext.evaluation.tasks import EvalTask

# No name in eval_sets or eval_tasks has a space, so none clashes with these.
HELD_OUT = "held-out data"
PERPLEXITY_SET = "the perplexity set "  # The set's name follows.


def digest(value: object) -> str:
    """Returns a short hash of a value's `repr`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def of_held_out(loader: Loader) -> str:
    """Returns the fingerprint of the held-out data, and of how much of it is scored."""
    return digest((loader.identity, loader.limit and (loader.limit, loader.size)))


def of_perplexity_set(sets: PerplexitySets, name: str) -> str:
    """Returns the fingerprint of the documents of one perplexity set."""
    return digest(sets.checksums(name))


def of_requests(source: EvalSet | EvalTask) -> str:
    """Returns the fingerprint of all that a set or a task asks, and of its answers."""
    if isinstance(source, EvalSet):
        hashed = hashlib.sha256(repr(source.bytes).encode())
    else:
        hashed = hashlib.sha256(repr([(item.choices, item.answer, item.delimiter) for item in source.items]).encode())
    for context, continuation in source.requests:
        hashed.update(b"%b|%b|" % (context.tobytes(), continuation.tobytes()))
    return hashed.hexdigest()[:16]
