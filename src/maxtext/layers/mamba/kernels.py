"""Chooses the size of Mamba-2's chunks."""

from typing import NamedTuple

from maxtext.specs.kernels import KernelRequest, Tuning

OPERATION = "Mamba-2"
USUAL_CHUNK = 128
CPU_CHUNK = 64  # The work inside chunks grows with their size, and a CPU gains little from larger matmuls.


class Chunking(NamedTuple):
    size: int

    def __str__(self) -> str:
        return f"chunks of {self.size}"


def tuned(tuning: Tuning, request: KernelRequest) -> Tuning:
    size = request.config.mamba_chunk_size or (CPU_CHUNK if request.platform == "cpu" else USUAL_CHUNK)
    return tuning.with_kernel(OPERATION, Chunking(size))


def chunk_size(tuning: Tuning) -> int:
    return tuning.kernel(OPERATION).size
