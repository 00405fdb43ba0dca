"""The limits on this process's memory. Each errs on the large side, so a job that needs more cannot run."""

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
    name: str
    bytes: int
    pool: str | None = None  # Processes that name the same one share these bytes.


def limits() -> list[Limit]:
    machine, swap = f"{socket.gethostname()} {_read(PROC / 'sys/kernel/random/boot_id')}", psutil.swap_memory().total
    whole = Limit("the machine has", psutil.virtual_memory().total + swap, machine)
    return [whole, *_of_cgroups(machine, swap), *_of_ulimit()] if sys.platform == "linux" else [whole]


def _of_cgroups(machine: str, swap: int) -> Iterator[Limit]:
    """Containers and Slurm set these. Those of the groups above this process's own hold too."""
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (CGROUPS, "memory.max")
        for group in (path := PurePosixPath(own.lstrip("/")), *path.parents):
            if (most := _read(root / group / name)).isdecimal():
                swappable = _read(root / group / "memory.swap.max")
                extra = min(swap, int(swappable)) if swappable.isdecimal() else swap
                yield Limit("its cgroup allows", int(most) + extra, f"{machine} {(root / group).stat().st_ino}")


def _of_ulimit() -> Iterator[Limit]:
    for flag, kind, used in (("v", resource.RLIMIT_AS, _at_first().vms), ("d", resource.RLIMIT_DATA, _at_first().data)):
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield Limit(f"ulimit -{flag} leaves", max(most - used, 0))


@cache
def _at_first() -> Any:
    """What libraries and threads take. Later figures would include the job's own arrays, and memory that was freed."""
    return psutil.Process().memory_info()


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
