"""Compares each kernel that a job uses with its reference, on the job's own devices."""

import time
from collections.abc import Iterator

from maxtext.errors import RunError, note
from maxtext.kernels import transformer_engine
from maxtext.layers.attention.spec import with_heads
from maxtext.tools.check import mixer_trials, product_trials
from maxtext.tools.check.comparison import Trial, compare
from maxtext.tools.check.outcome import Outcome
from maxtext.trainers.pre_train.program import Program


def before_training(program: Program) -> None:
    """Every host must call it, outside `peers.synchronized_errors`. If a kernel is wrong, all raise."""
    if not wanted(program):
        return
    began = time.perf_counter()
    for outcome in outcomes(program):
        if not outcome.passed:
            raise RunError(f"A kernel failed its check. {outcome} check_kernels=false trains without this check.")
    note(f"the kernels match their references ({time.perf_counter() - began:.0f} s)")


def wanted(program: Program) -> bool:
    """The test suite covers a CPU's kernels."""
    return program.config.check_kernels and program.tuning.platform != "cpu"


def outcomes(program: Program) -> Iterator[Outcome]:
    if program.tuning.quantization.by_transformer_engine:
        transformer_engine.check(program.model.target)
    return (compare(trial, program) for trial in trials(program))


def trials(program: Program) -> Iterator[Trial]:
    spec, tuning, length = program.spec, program.tuning, program.config.max_target_length
    kinds = [layer.attention for layer in spec.layers if layer.attention]
    windows = {(kind.window if kind.window and kind.window < length else None, kind.heads): kind for kind in kinds}
    for (window, _), kind in windows.items():
        yield mixer_trials.attention_trial(program, window, with_heads(spec, kind))
    if spec.delta and tuning.delta_chunk > 1:
        yield mixer_trials.delta_rule_trial(program, spec.delta)
    if tuning.quantization.name or tuning.overlap:
        yield product_trials.projection_trial(program)
    if spec.moe and tuning.experts != "plain":
        yield product_trials.grouped_matmul_trial(program, spec.moe)
        yield product_trials.routing_trial(program, spec.moe)
    if tuning.loss_tiles:
        yield product_trials.loss_trial(program, tuning.loss_tiles)
