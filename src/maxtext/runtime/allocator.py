"""Sets glibc's allocator for XLA's CPU steps, which allocate their scratch memory anew each time. It needs no JAX."""

import ctypes
import mmap
import os
import platform
import sys
from functools import cache
from pathlib import Path

from maxtext.runtime.cluster import has_tpu

TRIM_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -4, -8  # Options of mallopt.
MADV_HUGEPAGE = 14
HUGE_PAGES = "glibc.malloc.hugetlb"
POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def keep_freed_memory() -> None:
    """Makes glibc keep freed blocks. By default they are unmapped, and each page faults again at the next step."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((TRIM_THRESHOLD, -1), (MMAP_MAX, 0), (ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def release_freed_memory() -> None:
    """Returns the heap's holes to the system. The compiler leaves many, and a step's buffers are too large for them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(sys.maxsize))  # The heap's end stays, with its huge pages.


def use_huge_pages() -> None:
    """Restarts the command in this process with huge pages, which make steps up to 30% shorter.

    glibc reads that setting only when a process starts.
    """
    words, tunables = sys.orig_argv[1:], os.environ.get("GLIBC_TUNABLES", "")
    program = "".join(words[1:2]) if words[:1] == ["-m"] else Path("".join(words[:1])).name
    is_our_command = program in ("maxtext", "maxtext.train", "maxtext.sweep", "maxtext.trainers.pre_train.train")
    if is_our_command and _needs_request():
        variables = os.environ | {"GLIBC_TUNABLES": f"{tunables}:{HUGE_PAGES}=1".lstrip(":")}
        os.execve(sys.executable, [sys.executable, *words], variables)


@cache
def advise_huge_pages() -> None:
    """Gets huge pages without a restart, by growing the heap once with address space that is marked for them."""
    if platform.libc_ver()[0] != "glibc" or not _needs_request():
        return
    keep_freed_memory()
    libc, size = ctypes.CDLL(None), os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def _needs_request() -> bool:
    """Returns whether steps run on the CPU, huge pages come only on request, and glibc does not request them yet."""
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not (has_tpu() or os.path.exists("/dev/nvidiactl"))
    requested = HUGE_PAGES in os.environ.get("GLIBC_TUNABLES", "")
    return on_cpu and not requested and POLICY.exists() and "[madvise]" in POLICY.read_text()
