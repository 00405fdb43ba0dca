"""Compares the memory that a job needs with the limits of all its hosts and devices.

A process that exceeds a limit would be killed, swap or hang. Only certain needs are counted, so a job that would fit is
never refused. Every host must call each function that takes a mesh, outside `peers.synchronized_errors`.
"""

import os
from collections import Counter
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from maxtext.errors import RunError
from maxtext.inspection.report import size
from maxtext.runtime import host_memory, peers
from maxtext.runtime.host_memory import Limit


class Demand(NamedTuple):
    """The bytes that all the processes under one memory limit need of it."""

    bytes: int
    processes: int
    limit: Limit

    @property
    def share(self) -> float:
        return self.bytes / max(self.limit.bytes, 1)

    def check(self, what: str, fix: str) -> None:
        """Raises if the demand exceeds its limit. The message names `what` needs the memory, and the `fix`."""
        if self.share > 1:
            shared = f" in {self.processes} processes" if self.processes > 1 else ""
            raise RunError(
                f"The job does not fit: {what} would take {size(self.bytes)}{shared}, "
                f"and {self.limit.name} {size(self.limit.bytes)}. {fix}."
            )


def highest_demand(mesh: Mesh, on_each_device: int, on_host: int) -> Demand:
    """Returns the demand on the memory limit with the highest use across hosts."""
    devices = mesh.local_devices
    if devices[0].platform == "cpu":
        local = [(on_host + on_each_device * len(devices), limit) for limit in host_memory.limits()]
    else:
        local = [(on_host, limit) for limit in host_memory.limits()]
        local += [(on_each_device, limit) for limit in _device_limits(devices)]
    needs = [(need, Limit(*limit)) for process in peers.gather(local) for need, limit in process]
    totals, processes = Counter[Limit](), Counter[Limit]()
    for need, limit in needs:
        totals[limit] += need
        processes[limit] += 1
    demands = [
        Demand(totals[limit], processes[limit], limit) if limit.pool else Demand(need, 1, limit)
        for need, limit in needs
    ]
    return max(demands, key=lambda demand: demand.share)


def check_compiled(mesh: Mesh, compiled: jax.stages.Compiled, what: str, fix: str) -> None:
    """Refuses a compiled function that does not fit on CPUs. An accelerator's runtime does that itself."""
    if mesh.devices.flat[0].platform == "cpu":
        highest_demand(mesh, peak_bytes(compiled, "cpu"), 0).check(what, fix)


def peak_bytes(compiled: jax.stages.Compiled, platform: str) -> int:
    """Returns the bytes that a compiled function needs on one device for its arguments, results and temporaries."""
    analysis: Any = compiled.memory_analysis()
    held = analysis.argument_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    # Temporaries are one block. A TPU also states the peak of its schedule, which can count what is on the host.
    allocated = held + analysis.temp_size_in_bytes
    return min(analysis.peak_memory_in_bytes, allocated) if platform == "tpu" else allocated


def _device_limits(devices: list[jax.Device]) -> list[Limit]:
    if os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "bfc").lower() not in ("bfc", "default"):  # Others can grow.
        return []
    stated = [(device.memory_stats() or {}).get("bytes_limit") for device in devices]
    return [Limit("a device offers", min(filter(None, stated)))] if any(stated) else []
