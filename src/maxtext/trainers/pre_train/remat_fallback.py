"""Compiles the training step so that it fits: remat_policy=auto keeps less if the planner's choice proves too large."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from maxtext.errors import note
from maxtext.inspection.report import size
from maxtext.runtime import peers
from maxtext.trainers.pre_train.program import Program


class Attempt(NamedTuple):
    program: Program  # With the policy that was compiled. Its state and batches are those of the program given.
    lowered: jax.stages.Lowered
    outcome: jax.stages.Compiled | jax.errors.JaxRuntimeError  # A TPU's compiler refuses a step that does not fit.


def compile_train_step(program: Program) -> tuple[Program, jax.stages.Compiled]:
    """Every host must call this, and all get the same policy. The last policy's step may still be too large."""
    program, _, outcome = best_attempt(program)
    if isinstance(outcome, Exception):
        raise outcome
    return program, outcome


def best_attempt(program: Program, say: Callable[[str], None] = note) -> Attempt:
    """The first that fits, or else the last."""
    while True:
        with peers.synchronized_errors():
            attempt = _attempt(program)
        if not (leaner := program.with_remat_fallback()) or not (reasons := peers.gather(_too_large(attempt))):
            return attempt
        say(f"remat_policy=auto steps down from {program.policy} to {leaner.policy}: {reasons[0]}")
        program = leaner


def peak_bytes(compiled: jax.stages.Compiled, platform: str) -> int:
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    # Temporaries are one block. A TPU also states the peak of its schedule, which can count what is on the host.
    allocated = held + memory.temp_size_in_bytes
    return min(memory.peak_memory_in_bytes, allocated) if platform == "tpu" else allocated


def _attempt(program: Program) -> Attempt:
    lowered = program.trace_train_step(with_hyperparameters=True).lower()
    try:
        return Attempt(program, lowered, program.compile(lowered))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return Attempt(program, lowered, error)


def _too_large(attempt: Attempt) -> str | None:
    program, _, outcome = attempt
    if isinstance(outcome, Exception):
        return "the compiler ran out of the device's memory"
    peak, capacity = peak_bytes(outcome, program.tuning.platform), program.capacity
    return f"compiled, it needs {size(peak)} of {size(capacity)}" if capacity and peak > capacity else None
