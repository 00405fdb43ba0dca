"""Lists the collectives of a compiled program, and adds up what they send between nodes."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from maxtext.inspection.hlo import Instruction, Module, array_bytes

KIND = re.compile("(all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-permute|recv)(-start)?")
SYNC_SCOPE = "diloco_sync"  # The name under which DiLoCo's conditionals are traced.


class Collective(NamedTuple):
    """The total of one kind of collective over one set of mesh axes."""

    kind: str
    axes: str
    calls: int  # In one step.
    bytes: int  # Of one device in one step: the whole array that is gathered, reduced or exchanged.
    # A ragged all-to-all counts the buffer that receives, of which only the part in use is sent.


class Call(NamedTuple):
    """One collective instruction, and how often it runs."""

    kind: str
    group: list[int]  # Some devices that take part together. Empty between TPU slices, where the hosts carry it.
    bytes: int  # As in `Collective`, for one call.
    times: int  # In one step.
    when: str  # Says when it runs, if not in every step.
    line: str


def collectives(hlo: Module, sizes: Mapping[str, int], dcn_axes: str) -> list[Collective]:
    """Returns a step's collectives by kind and mesh axes, the largest first.

    `sizes` is the mesh's shape. `dcn_axes` names the transfers between TPU slices, which go through the hosts.
    """
    calls: Counter[tuple[str, str]] = Counter()
    volume: Counter[tuple[str, str]] = Counter()
    for call in _calls(hlo, math.prod(sizes.values())):
        axes = f"{dcn_axes} (between slices)"
        if call.group:
            coordinates = np.unravel_index(call.group, tuple(sizes.values()))
            axes = " ".join(
                axis for axis, coordinate in zip(sizes, coordinates, strict=True) if len(set(coordinate)) > 1
            )
        if axes:
            calls[call.kind, axes + call.when] += call.times
            volume[call.kind, axes + call.when] += call.times * call.bytes
    return [Collective(*key, calls[key], size) for key, size in volume.most_common()]


def bytes_between_nodes(module: Module, nodes: Sequence[int]) -> int:
    """Returns what one device sends to other nodes or slices in an ordinary step. `nodes` has each device's node."""
    total = 0.0
    for call in _calls(module, len(nodes)):
        if not call.when:
            total += call.times * call.bytes * _share_between_nodes(call, nodes)
    return round(total)


def _share_between_nodes(call: Call, nodes: Sequence[int]) -> float:
    """Returns the fraction of a call's bytes that one device sends to other nodes."""
    if not call.group:
        return 1.0
    if call.kind == "collective-permute":
        pairs = re.findall(r"\{(\d+),(\d+)\}", call.line.partition("source_target_pairs=")[2].partition("}}")[0] + "}")
        return float(any(nodes[int(source)] != nodes[int(target)] for source, target in pairs))
    near = sum(nodes[device] == nodes[call.group[0]] for device in call.group)
    far = 1 - near / len(call.group)
    if "all-to-all" in call.kind:
        return far
    # The devices of a node split what it gathers or scatters. An all-reduce is one of each.
    return far / near * (2 if call.kind == "all-reduce" else 1)


def _calls(module: Module, devices: int) -> Iterator[Call]:
    """Yields each collective instruction that a step runs."""
    for instruction, computation, times, when in _executed(module):
        line, match = instruction.line, KIND.fullmatch(instruction.opcode)
        between_slices = re.search(r'_xla_megascale_transfer_type="(\w+)"', line)
        if not match or (match[1] == "recv" and not between_slices):
            continue
        kind, size = match[1], _result_bytes(instruction.type, match[1] if match[2] else None)
        if between_slices:
            yield Call(between_slices[1].lower().replace("_", "-"), [], size, times, when, line)
            continue
        group = _first_group(line, devices)
        size *= len(group) if kind == "reduce-scatter" else 1
        # On a TPU, a reduce-scatter can be a fusion of that name around an all-reduce and a slice.
        kind = "reduce-scatter" if computation.startswith("all-reduce-scatter") else kind
        yield Call(kind, group, size, times, when, line)


def _executed(module: Module) -> Iterator[tuple[Instruction, str, int, str]]:
    """Yields each instruction with its computation, its runs in a step, and its condition if it does not always run."""
    fused: set[str] = set()

    def walk(name: str, times: int, when: str) -> Iterator[tuple[Instruction, str, int, str]]:
        for instruction in module.computations[name].values():
            line = instruction.line
            # A collective that is fused into several matmuls appears in each, under one channel.
            if "chain_id" in line and (channel := re.search(r"channel_id=\d+", line)):
                if channel[0] in fused:
                    continue
                fused.add(channel[0])
            yield instruction, name, times, when or (", in a sync" if SYNC_SCOPE in line else "")
            if instruction.opcode.endswith(("-done", "-update")):
                continue
            trips, inner = _trips(instruction, module), when
            if not when and instruction.opcode == "conditional" and SYNC_SCOPE in line:
                inner = ", in a sync"
            elif not when and trips is None and module.is_extra_round(instruction):
                inner = ", in an extra round"
            for called in instruction.called:
                yield from walk(called, times * (trips or 1), inner)

    return walk(module.entry, 1, "")


def _trips(instruction: Instruction, module: Module) -> int | None:
    """Returns a loop's number of iterations, 1 for any other instruction, and None if the data decides.

    A TPU's compiler states no count, so it is read from the loop's condition.
    """
    condition = re.search(r"condition=%([\w.\-]+)", instruction.attributes)
    if not condition:
        return 1
    lines = "\n".join(each.line for each in module.computations[condition[1]].values())
    limit = re.search(r"s32\[\]\S* constant\((\d+)\)", lines)
    return instruction.known_trips or (int(limit[1]) if limit else None)


def _result_bytes(text: str, started: str | None) -> int:
    """Returns the size of a collective's results.

    The type of an asynchronous start holds its operands, then its results, then some flags.
    """
    arrays = array_bytes(text.replace("u32[]", ""))
    paired = started and (text.startswith("((") or started in ("all-gather", "collective-permute"))
    return sum(arrays[len(arrays) // 2 :] if paired else arrays)


def _first_group(line: str, devices: int) -> list[int]:
    """Returns the devices of a collective's first replica group, from any of XLA's three notations."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)\}", line):
        return _numbers(listed[1])
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]<=(\S+)", line):
        return _iota(iota[2])[: int(iota[1])].tolist()
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\](.*?) \{(.*?)\}", line):
        shape = {axis: int(size) for axis, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
        ids = _iota(mesh[2]) if "[" in mesh[2] else np.arange(math.prod(shape.values()))
        index = tuple(slice(None) if f"'{axis}'" in mesh[3] else 0 for axis in shape)
        return ids.reshape(tuple(shape.values()))[index].ravel().tolist()
    return list(range(devices))


def _iota(text: str) -> np.ndarray:
    """Expands XLA's iota notation: [2,4]T(1,0) means consecutive numbers in that shape, transposed."""
    shape = _numbers(text[text.index("[") : text.index("]")])
    order = re.search(r"T\(([\d,]+)\)", text)
    ids = np.arange(math.prod(shape)).reshape(shape)
    return (ids.transpose(_numbers(order[1])) if order else ids).ravel()


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
