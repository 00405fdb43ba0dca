"""Compiles the training step. If it proves too large, remat_policy=auto falls back to a policy that saves less."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from maxtext.errors import note
from maxtext.inspection.report import size
from maxtext.runtime import peers
from maxtext.runtime.memory import peak_bytes
from maxtext.trainers.pre_train.program import Program


class CompileAttempt(NamedTuple):
    """The result of compiling the step with one remat policy."""

    program: Program  # It has the remat policy that was compiled, and takes the same state and batches as any other.
    lowered: jax.stages.Lowered
    outcome: jax.stages.Compiled | jax.errors.JaxRuntimeError  # A TPU's compiler refuses a step that does not fit.


def compile_train_step(program: Program) -> tuple[Program, jax.stages.Compiled]:
    """Returns the program with the remat policy that was chosen, and its compiled step.

    Every host must call this, and all get the same policy. The last policy's step may still be too large.
    """
    program, _, outcome = best_attempt(program)
    if isinstance(outcome, Exception):
        raise outcome
    return program, outcome


def best_attempt(program: Program, say: Callable[[str], None] = note) -> CompileAttempt:
    """Compiles with each remat policy in turn. Returns the first attempt that fits, or else the last."""
    while True:
        with peers.synchronized_errors():
            attempt = _attempt(program)
        fallback = program.with_remat_fallback()
        if not fallback:
            return attempt
        reasons = peers.gather(_why_too_large(attempt))
        if not reasons:
            return attempt
        say(f"remat_policy=auto steps down from {program.policy} to {fallback.policy}: {reasons[0]}")
        program = fallback


def _attempt(program: Program) -> CompileAttempt:
    lowered = program.trace_train_step(with_hyperparameters=True).lower()
    try:
        return CompileAttempt(program, lowered, program.compile(lowered))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return CompileAttempt(program, lowered, error)


def _why_too_large(attempt: CompileAttempt) -> str | None:
    """Returns why a step does not fit on this host, or None if it does."""
    program, _, outcome = attempt
    if isinstance(outcome, Exception):
        return "the compiler ran out of the device's memory"
    peak, capacity = peak_bytes(outcome, program.tuning.platform), program.capacity
    return f"compiled, it needs {size(peak)} of {size(capacity)}" if capacity and peak > capacity else None
