"""Gives a CPU's cores a JAX device each. To the rest of the trainer they stay one device."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from maxtext import command
from maxtext.errors import note
from maxtext.runtime import cluster
from maxtext.specs.layout import AXES

AXIS = "core"
MAX_CORES = 16
_made = threading.Event()


def make_core_devices(count: int | None, embedded: bool = False) -> bool:
    """Asks JAX for a CPU device for each core, before JAX starts. Returns whether the cores have such devices.

    A program that calls a command's `main` keeps its own devices. `embedded` overrides that, for a `Job`.
    """
    if _made.is_set():
        return True
    user_chose = jax.config.jax_num_cpu_devices > 0 or "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if user_chose or cluster.detect() or not (embedded or command.owns_process.is_set()):
        return False
    try:
        jax.config.update("jax_num_cpu_devices", count or min(available, MAX_CORES))
    except RuntimeError:  # JAX has started.
        if jax.default_backend() == "cpu" and available > 1:
            note("JAX was already running, so the cores cannot split the batch. To go faster, make the Job first")
        return False
    _made.set()
    return True


def mesh_of(cores: Sequence[jax.Device]) -> Mesh:
    """Returns a mesh with the cores on its first axis, and the usual axes at size 1."""
    return Mesh(np.array(cores).reshape(-1, *[1] * len(AXES)), (AXIS, *AXES))


def map_over_cores(
    function: Callable[[Any, Any], tuple[Any, Any]], mesh: Mesh
) -> Callable[[Any, Any], tuple[Any, Any]]:
    """Maps a function of the weights and some micro-batches over the cores, each with its share of them.

    The function returns a pair. The first results are summed over the cores, and the second are concatenated.
    """

    def on_core(params: Any, micro_batches: Any) -> tuple[Any, Any]:
        summed, per_micro_batch = function(params, micro_batches)
        return jax.lax.psum(summed, AXIS), per_micro_batch

    specs = PartitionSpec(), PartitionSpec(AXIS)
    return jax.shard_map(on_core, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
