"""Refuses a batch, a state or a step that cannot fit in memory, before it is allocated.

Every host must call each check, outside `peers.synchronized_errors`, and all raise the same error.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from maxtext.errors import RunError, cause, out_of_memory
from maxtext.runtime import memory
from maxtext.trainers.pre_train.program import Program

TOKEN_BYTES = 10  # An input, a target and two masks.
LARGE_STATE = 0.25  # A share of a memory limit.
SMALLER_BATCH = "Lower per_device_batch_size or max_target_length"
SMALLER_MODEL = "Use a smaller model or vocab_size, or more devices or memory. plan says what a cluster holds"
SMALLER_STEP = (
    "Lower rows_per_pass, per_device_batch_size or max_target_length, set remat_policy=full, or use a smaller model"
)


def for_batches(program: Program) -> None:
    """Refuses a training or evaluation batch that does not fit in a host's memory."""
    config, layout = program.config, program.layout
    evaluates = config.scores_held_out or config.olmo_ppl_eval_interval > 0 or config.has_named_evals
    sequences = max(layout.global_batch, layout.eval_batch if evaluates else 0) // jax.process_count()
    on_host = TOKEN_BYTES * sequences * config.max_target_length
    memory.highest_demand(program.rules.mesh, 0, on_host).check("a batch", SMALLER_BATCH)


def for_state(program: Program) -> None:
    """Refuses a training state that does not fit."""
    _demand_of_arrays(program, (program.shapes, program.frozen_weights)).check(
        "the weights and the optimizer's state", SMALLER_MODEL
    )


def for_weights(program: Program) -> None:
    """Refuses a model whose weights alone do not fit."""
    _demand_of_arrays(program, program.weights).check("the weights", SMALLER_MODEL)


def for_step(program: Program, compiled: jax.stages.Compiled, what: str = "a step", fix: str = SMALLER_STEP) -> None:
    """Refuses a compiled step whose arguments and temporaries do not fit."""
    memory.check_compiled(program.rules.mesh, compiled, what, fix)


def state_is_large(program: Program) -> bool:
    """Returns whether the state takes so much of a CPU's memory that the step should be checked before it is made."""
    return program.tuning.platform == "cpu" and _demand_of_arrays(program, program.shapes).share > LARGE_STATE


def bytes_per_device(shapes: Any, offloaded: bool = False) -> int:
    """Returns the bytes of one device's shards: those in its own memory, or else those `offloaded` to the host."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(shapes)
        if (array.sharding.memory_kind == "pinned_host") == offloaded
    )


@contextmanager
def running_out() -> Iterator[None]:
    """Turns an out-of-memory failure that the checks did not foresee into a short error."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise RunError(f"The job does not fit: {cause(error)}. train_compile says which settings help.") from error


def _demand_of_arrays(program: Program, shapes: Any) -> memory.Demand:
    mesh = program.rules.mesh
    on_host = bytes_per_device(shapes, offloaded=True) * len(mesh.local_devices)
    return memory.highest_demand(mesh, bytes_per_device(shapes), on_host)
