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
MOST = 16
_offered = threading.Event()


def offer(asked: int | None, in_any_program: bool = False) -> bool:
    """Before JAX starts. Not in a program that calls `main`, as its own devices would change."""
    if _offered.is_set():
        return True
    chosen = jax.config.jax_num_cpu_devices > 0 or "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    here = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if chosen or cluster.detect() or not (in_any_program or command.owns_process.is_set()):
        return False
    try:
        jax.config.update("jax_num_cpu_devices", asked or min(here, MOST))
    except RuntimeError:  # JAX has started.
        if jax.default_backend() == "cpu" and here > 1:
            note("JAX was already running, so the cores cannot each take passes. To go faster, make the Job first")
        return False
    _offered.set()
    return True


def mesh_of(cores: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(cores).reshape(-1, *[1] * len(AXES)), (AXIS, *AXES))


def shared_out(function: Callable[[Any, Any], tuple[Any, Any]], mesh: Mesh) -> Callable[[Any, Any], tuple[Any, Any]]:
    """`function` of the weights and of each core's run of passes. Its first results are added, its second joined."""

    def on_core(params: Any, passes: Any) -> tuple[Any, Any]:
        summed, kept = function(params, passes)
        return jax.lax.psum(summed, AXIS), kept

    specs = PartitionSpec(), PartitionSpec(AXIS)
    return jax.shard_map(on_core, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
