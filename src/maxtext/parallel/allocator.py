"""Sets glibc's allocator for XLA's CPU steps, which allocate their scratch memory anew each time. It needs no JAX."""

import ctypes
import os
import platform
import sys
from pathlib import Path

from maxtext.parallel.cluster import has_tpu

TRIM_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -4, -8  # Options of mallopt.
HUGE_PAGES = "glibc.malloc.hugetlb"
POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def keep_freed_memory() -> None:
    """By default freed blocks are unmapped, and each page faults again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((TRIM_THRESHOLD, -1), (MMAP_MAX, 0), (ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def use_huge_pages() -> None:
    """Starts the command again in this process, as glibc reads that setting only then. Steps are up to 30% shorter."""
    words, tunables = sys.orig_argv[1:], os.environ.get("GLIBC_TUNABLES", "")
    program = "".join(words[1:2]) if words[:1] == ["-m"] else Path("".join(words[:1])).name
    ours = program in ("maxtext", "maxtext.train", "maxtext.trainers.pre_train.train")
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not (has_tpu() or os.path.exists("/dev/nvidiactl"))
    if ours and on_cpu and HUGE_PAGES not in tunables and POLICY.exists() and "[madvise]" in POLICY.read_text():
        variables = os.environ | {"GLIBC_TUNABLES": f"{tunables}:{HUGE_PAGES}=1".lstrip(":")}
        os.execve(sys.executable, [sys.executable, *words], variables)
