"""Compiles an evaluation step, and runs it over batches."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import jax

from maxtext.runtime import memory
from maxtext.trainers.pre_train.program import Program

T = TypeVar("T")


def compile_step(program: Program, traced: jax.stages.Traced) -> jax.stages.Compiled:
    """Compiles an evaluation step, and refuses it if it does not fit in memory. Every host must call this."""
    compiled = program.compile(traced.lower())
    memory.check_compiled(program.rules.mesh, compiled, "an evaluation", "Lower eval_per_device_batch_size")
    return compiled


def fetch_results(dispatched: Iterable[T]) -> Iterator[T]:
    """Yields each batch's results on the host. It dispatches the next batch first, so that the device stays busy."""
    pending: list[T] = []
    for results in dispatched:
        pending.append(results)
        if len(pending) > 1:
            yield jax.device_get(pending.pop(0))
    yield from map(jax.device_get, pending)
