"""Compares each kernel that a job uses with its reference, on the job's own devices."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace

from maxtext.errors import RunError, note
from maxtext.kernels import transformer_engine
from maxtext.models.check import trials
from maxtext.trainers.pre_train.kernel_comparison import compare
from maxtext.trainers.pre_train.outcome import Outcome
from maxtext.trainers.pre_train.program import Program


def before_training(program: Program) -> None:
    """Raises on every host if a kernel is wrong. All hosts must call this, outside `peers.synchronized_errors`."""
    if not wanted(program):
        return
    began = time.perf_counter()
    for outcome in outcomes(program):
        if not outcome.passed:
            raise RunError(f"A kernel failed its check. {outcome} check_kernels=false trains without this check.")
    note(f"the kernels match their references ({time.perf_counter() - began:.0f} s)")


def wanted(program: Program) -> bool:
    """Returns whether the job checks its kernels. On a CPU it does not, as the test suite covers those."""
    return program.config.check_kernels and program.tuning.platform != "cpu"


def outcomes(program: Program) -> Iterator[Outcome]:
    if program.tuning.quantization.by_transformer_engine:
        transformer_engine.check(program.model.target)
    on_frozen = (
        compare(replace(trial, name=f"the {name}'s {trial.name}"), model.program)
        for name, model in program.frozen_models.items()
        for trial in trials(model.program)
    )
    return itertools.chain((compare(trial, program) for trial in trials(program)), on_frozen)
