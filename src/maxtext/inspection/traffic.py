"""Counts the kernels that a compiled step launches, and the memory traffic of those that are not matmuls.

Such a kernel can go no faster than memory, so its bytes are time in which the tensor cores idle.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from maxtext.inspection.hlo import Computation, Instruction, Module, array_bytes

NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "partition-id", "replica-id"),
    *("opt-barrier", "add-dependency", "copy-done", "fusion-done"),
}
TRANSFER = re.compile(r"all-gather|all-reduce|reduce-scatter|all-to-all|collective-|async-|^send|^recv")
MATMULS = {"dot", "scaled-dot", "custom-call"}  # The last are the kernels of libraries.
SLICES = {"dynamic-slice", "slice", "gather"}
UPDATES = {"dynamic-update-slice", "scatter"}


class KernelGroup(NamedTuple):
    """A group of kernels with the same last operation and the same largest result."""

    operation: str
    result: str  # The type and shape of the largest array that each writes.


@dataclass
class Traffic:
    """The kernel launches and memory traffic of one device in one step."""

    launches: int = 0
    bytes_by_source: Counter[KernelGroup] = field(default_factory=Counter)

    @property
    def bytes(self) -> int:
        return self.bytes_by_source.total()

    def add(self, other: "Traffic", times: int = 1) -> None:
        self.launches += times * other.launches
        self.bytes_by_source.update({source: times * size for source, size in other.bytes_by_source.items()})


def traffic(module: Module, computation: str | None = None) -> Traffic:
    """Counts every iteration of each loop, under an ordinary load.

    The extra rounds of overloaded experts are left out. Any other loop whose length depends on the data counts once,
    and a conditional counts as its costliest branch.
    """
    total = Traffic()
    for instruction in module.computations[computation or module.entry].values():
        if instruction.opcode in ("while", "call", "async-start"):
            if not module.is_extra_round(instruction):
                total.add(traffic(module, instruction.called[0]), instruction.known_trips or 1)
        elif instruction.opcode == "conditional":
            branches = [traffic(module, name) for name in instruction.called]
            total.add(max(branches, key=lambda branch: (branch.bytes, branch.launches)))
        elif instruction.opcode not in NO_KERNEL and not TRANSFER.search(instruction.opcode):
            total.launches += 1
            if moved := _kernel_bytes(module, instruction):
                total.bytes_by_source[_source(instruction)] += moved
    return total


def _kernel_bytes(module: Module, kernel: Instruction) -> int:
    """Returns the bytes that a kernel reads and writes, or 0 if it holds a matmul or a collective."""
    if not kernel.opcode.startswith("fusion"):
        return 0 if kernel.opcode in MATMULS else 2 * kernel.bytes
    fused = module.computations[kernel.called[0]]
    if any(each.opcode in MATMULS or TRANSFER.search(each.opcode) for each in fused.values()):
        return 0
    read = sum(_read(fused, each) for each in fused.values() if each.opcode == "parameter")
    return read + sum(_written(fused, each) for each in fused.values() if each.is_root)


def _read(fused: Computation, array: Instruction) -> int:
    """Returns the bytes that a fusion reads of an array.

    An array that is only sliced counts as its slices, and one that is updated in place is not read.
    """
    total = 0
    for user in (each for each in fused.values() if array.name in each.operands):
        if user.opcode == "bitcast":
            total += _read(fused, user)
        elif user.opcode not in SLICES | UPDATES or user.operands[0] != array.name:
            return array.bytes
        elif user.opcode in SLICES:
            total += user.bytes
    return min(total, array.bytes)


def _written(fused: Computation, result: Instruction) -> int:
    """Returns the bytes that a fusion writes for a result. An update in place counts only what it changes."""
    match result.opcode:
        case "tuple" | "bitcast":
            return sum(_written(fused, fused[name]) for name in result.operands)
        case "dynamic-update-slice":
            return fused[result.operands[1]].bytes
        case "scatter":  # It reads the entries that it changes.
            return 2 * fused[result.operands[-1]].bytes
    return result.bytes


def _source(kernel: Instruction) -> KernelGroup:
    """Names a kernel by the last operation in it, and by the innermost `jax.named_scope` of the form `<name>`."""
    operation = kernel.source.rpartition("/")[2] or re.sub(r"[.\d]+$", "", kernel.name)
    if scopes := re.findall(r"<(\w+)>", kernel.source):
        operation = f"{scopes[-1]}{', backward' if 'transpose(' in kernel.source else ''}: {operation}"
    arrays = re.findall(r"\w+\[[\d,]*\]", kernel.type)
    return KernelGroup(operation, max(arrays, key=array_bytes, default=""))
