"""Refuses what cannot fit in memory before it is allocated. Otherwise the process would be killed, swap or hang.

It counts only what is certain, so it refuses no job that would fit. Every host must call each check, outside
`peers.synchronized_errors`, and all raise the same error.
"""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from maxtext.errors import RunError, cause, out_of_memory
from maxtext.inspection.report import size
from maxtext.runtime import host_memory, peers
from maxtext.runtime.host_memory import Limit
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.remat_fallback import peak_bytes

TOKEN_BYTES = 10  # An input, a target and two masks.
CROWDED = 0.25  # Of a limit.
SMALLER_BATCH = "Lower per_device_batch_size or max_target_length"
SMALLER_MODEL = "Use a smaller model or vocab_size, or more devices or memory. plan says what a cluster holds"
SMALLER_STEP = (
    "Lower rows_per_pass, per_device_batch_size or max_target_length, set remat_policy=full, or use a smaller model"
)


class Demand(NamedTuple):
    """What all the processes that share a limit need of it."""

    bytes: int
    processes: int
    limit: Limit

    @property
    def share(self) -> float:
        return self.bytes / max(self.limit.bytes, 1)


def for_batches(program: Program) -> None:
    config, layout = program.config, program.layout
    evaluates = config.eval_interval > 0 or config.olmo_ppl_eval_interval > 0 or config.has_named_evals
    rows = max(layout.global_batch, layout.eval_batch if evaluates else 0) // jax.process_count()
    _refuse("a batch", _tightest(program, 0, TOKEN_BYTES * rows * config.max_target_length), SMALLER_BATCH)


def for_state(program: Program) -> None:
    _refuse("the weights and the optimizer's state", _of_arrays(program, program.shapes), SMALLER_MODEL)


def for_weights(program: Program) -> None:
    _refuse("the weights", _of_arrays(program, program.weights), SMALLER_MODEL)


def for_step(program: Program, compiled: jax.stages.Compiled, what: str = "a step", fix: str = SMALLER_STEP) -> None:
    """With its arguments and its temporaries. An accelerator's runtime refuses a step that is too large itself."""
    if program.tuning.platform == "cpu":
        _refuse(what, _tightest(program, peak_bytes(compiled, "cpu"), 0), fix)


def is_crowded(program: Program) -> bool:
    """Whether the state takes so much of a CPU's memory that it should not be made before the step is known to fit."""
    return program.tuning.platform == "cpu" and _of_arrays(program, program.shapes).share > CROWDED


def bytes_per_device(shapes: Any, offloaded: bool = False) -> int:
    """Of one device's shards of these arrays: those in its own memory, or else those `offloaded` to the host."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(shapes)
        if (array.sharding.memory_kind == "pinned_host") == offloaded
    )


@contextmanager
def running_out() -> Iterator[None]:
    """For what the checks did not foresee."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise RunError(f"The job does not fit: {cause(error)}. train_compile says which settings help.") from error


def _refuse(what: str, demand: Demand, fix: str) -> None:
    if demand.share > 1:
        shared = f" in {demand.processes} processes" if demand.processes > 1 else ""
        raise RunError(
            f"The job does not fit: {what} would take {size(demand.bytes)}{shared}, "
            f"and {demand.limit.name} {size(demand.limit.bytes)}. {fix}."
        )


def _of_arrays(program: Program, shapes: Any) -> Demand:
    on_host = bytes_per_device(shapes, offloaded=True) * len(program.rules.mesh.local_devices)
    return _tightest(program, bytes_per_device(shapes), on_host)


def _tightest(program: Program, on_each_device: int, on_host: int) -> Demand:
    """Of every limit of every process, the one of which most is needed."""
    devices, on_cpu = program.rules.mesh.local_devices, program.tuning.platform == "cpu"
    if on_cpu:
        on_host += on_each_device * len(devices)
    own = [(on_host, limit) for limit in host_memory.limits()]
    own += [] if on_cpu else [(on_each_device, limit) for limit in _device_limits(devices)]
    needs = [(need, Limit(*limit)) for process in peers.gather(own) for need, limit in process]
    pooled, sharers = Counter[Limit](), Counter(limit for _, limit in needs)
    for need, limit in needs:
        pooled[limit] += need
    demands = (Demand(pooled[x], sharers[x], x) if x.pool else Demand(need, 1, x) for need, x in needs)
    return max(demands, key=lambda demand: demand.share)


def _device_limits(devices: list[jax.Device]) -> list[Limit]:
    if os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "bfc").lower() not in ("bfc", "default"):  # Others can grow.
        return []
    stated = [(device.memory_stats() or {}).get("bytes_limit") for device in devices]
    return [Limit("a device offers", min(filter(None, stated)))] if any(stated) else []
