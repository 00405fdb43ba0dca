"""Finds the limits on this process's memory. Each errs on the large side, so a job that needs more cannot run."""

import resource
import socket
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import psutil

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class Limit(NamedTuple):
    """One limit on the memory of a process or a device."""

    name: str  # It reads on into the size in a message, as in "the machine has".
    bytes: int
    pool: str | None = None  # Processes that name the same one share these bytes.


def limits() -> list[Limit]:
    """Returns the limits that the machine, the cgroups and ulimit set."""
    machine, swap = f"{socket.gethostname()} {_read(PROC / 'sys/kernel/random/boot_id')}", psutil.swap_memory().total
    physical = Limit("the machine has", psutil.virtual_memory().total + swap, machine)
    return [physical, *_cgroup_limits(machine, swap), *_ulimits()] if sys.platform == "linux" else [physical]


def _cgroup_limits(machine: str, swap: int) -> Iterator[Limit]:
    """Yields the limits of this process's cgroup and of those above it, as containers and Slurm set them."""
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, own_group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (CGROUPS, "memory.max")
        path = PurePosixPath(own_group.lstrip("/"))
        for group in (path, *path.parents):
            allowed = _read(root / group / name)
            if allowed.isdecimal():
                swappable = _read(root / group / "memory.swap.max")
                extra = min(swap, int(swappable)) if swappable.isdecimal() else swap
                yield Limit("its cgroup allows", int(allowed) + extra, f"{machine} {(root / group).stat().st_ino}")


def _ulimits() -> Iterator[Limit]:
    for flag, kind, used in (
        ("v", resource.RLIMIT_AS, _initial_usage().vms),
        ("d", resource.RLIMIT_DATA, _initial_usage().data),
    ):
        allowed, _ = resource.getrlimit(kind)
        if allowed != resource.RLIM_INFINITY:
            yield Limit(f"ulimit -{flag} leaves", max(allowed - used, 0))


@cache
def _initial_usage() -> Any:
    """Returns the memory in use at the first call. Later figures would include the job's arrays and freed memory."""
    return psutil.Process().memory_info()


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
