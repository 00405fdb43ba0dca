"""Runs a kernel and its float32 reference on the job's mesh, forward and backward, and measures the gap."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.errors import InputError, RunError, brief
from maxtext.kernels import transformer_engine
from maxtext.kernels.trial import BFLOAT16, FLOAT32, FLOAT32_ON_ACCELERATORS, Arrays, Trial
from maxtext.runtime import peers
from maxtext.trainers.pre_train import memory_check
from maxtext.trainers.pre_train.outcome import Outcome
from maxtext.trainers.pre_train.program import Program

WORST_VECTOR = 5  # One token's error can be this many times the tolerance of a whole array.
QUIET_SUM = 64  # The rounding of a sum over more devices than this outgrows the tolerance.


def compare(trial: Trial, program: Program) -> Outcome:
    """Runs a trial on the job's devices. Every host must call this, and each gets the same outcome."""
    remedy = f"Set {trial.avoid} to avoid this kernel." if trial.avoid else "No setting avoids it. Try other devices."
    problem = None
    with peers.synchronized_errors():
        try:
            compiled = program.compile(traced(trial, program).lower())
        except InputError:
            raise
        except Exception as error:  # A kernel's library refuses in any way that it likes.
            problem = f"it does not compile ({type(error).__name__}: {brief(error, 400)})"
    if problems := peers.gather(problem):
        return Outcome(trial.name, False, problems[0], remedy)
    try:
        memory_check.for_step(program, compiled, "this trial", "Use a machine with more memory")
    except RunError as error:
        return Outcome(trial.name, False, str(error))
    try:
        errors = {name: float(error) for name, error in compiled(np.uint32(0)).items()}
    except jax.errors.JaxRuntimeError as error:
        failed = Outcome(trial.name, False, f"it does not run ({brief(error, 400)})", remedy)
        if peers.is_multi_process():  # The others may be inside a collective, where they cannot be told.
            raise RunError(str(failed)) from error
        return failed
    return _judged(trial, program, errors, remedy)


def traced(trial: Trial, program: Program) -> jax.stages.Traced:
    """Traces a program from a seed to the error of each result. The devices draw the operands themselves."""
    rules, exact = program.model.target.rules, _tolerance(trial, program) < BFLOAT16

    def rounded(x: Array) -> Array:
        """Rounds to bfloat16, so that both sides start from the same values where matmuls round float32."""
        return x if exact else jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)

    def results(function: Callable[..., Any], operands: Arrays, key: Array, precision: str) -> Arrays:
        with jax.default_matmul_precision(precision):
            outputs, backward = jax.vjp(lambda operands: jax.tree.leaves(function(**operands)), operands)
            (gradients,) = backward([rounded(trial.draw(key, x.shape)).astype(x.dtype) for x in outputs])
        names = ["the output"] if len(outputs) == 1 else [f"output {n + 1}" for n in range(len(outputs))]
        return dict(zip(names, outputs, strict=True)) | {_gradient(name): x for name, x in gradients.items()}

    def errors(seed: Array) -> Arrays:
        keys = (seed + np.uint32(number * 0x2545F491 % 2**32) for number in itertools.count(1))
        key = next(keys)
        operands = jax.lax.optimization_barrier(jax.tree.map(rounded, trial.operands(keys)))
        found = results(trial.kernel, operands, key, program.config.matmul_precision)
        expected = results(trial.reference, jax.tree.map(jnp.float32, operands), key, "highest")
        return jax.tree.map(relative_error, found, expected)

    with transformer_engine.scope(program.model.target):
        seed = jax.ShapeDtypeStruct((), jnp.uint32, sharding=rules.sharding())
        return jax.jit(errors, out_shardings=rules.sharding()).trace(seed)


def relative_error(found: Array, expected: Array) -> Array:
    """Returns the relative error of the whole array, or a fraction of the worst vector's if that is larger.

    The first shows a small error everywhere, and the second a large one in a single token or on a single device.
    """
    gaps, sizes = (jnp.square(jnp.atleast_1d(x)).sum(-1) for x in (found.astype(jnp.float32) - expected, expected))
    typical = sizes.mean() + 1e-30
    squared = jnp.maximum(gaps.mean() / typical, (gaps / jnp.maximum(sizes, typical)).max() / WORST_VECTOR**2)
    return jnp.where(jnp.isfinite(gaps.sum()), jnp.sqrt(squared), jnp.inf)


def _tolerance(trial: Trial, program: Program) -> float:
    on_cpu = program.tuning.platform == "cpu"
    if program.spec.dtype != "float32" or not (on_cpu or program.config.matmul_precision == "highest"):
        return max(BFLOAT16, trial.least_tolerance)
    return max(FLOAT32 if on_cpu else FLOAT32_ON_ACCELERATORS, trial.least_tolerance)


def _judged(trial: Trial, program: Program, errors: dict[str, float], remedy: str) -> Outcome:
    limits = dict.fromkeys(errors, _tolerance(trial, program))
    for name in trial.weights:
        limits[_gradient(name)] *= math.sqrt(max(program.layout.devices / QUIET_SUM, 1))
    worst = max(errors, key=lambda name: errors[name] / limits[name])
    error, limit = errors[worst], limits[worst]
    if error <= limit:
        return Outcome(trial.name, True, f"within {error:.1e} of its reference, where {limit:.1e} is allowed", remedy)
    gap = f"is {error:.1e} from its reference, where {limit:.1e} is allowed" if error < math.inf else "is not finite"
    return Outcome(trial.name, False, f"{worst} {gap}", remedy)


def _gradient(name: str) -> str:
    return f"the gradient of {name}"
