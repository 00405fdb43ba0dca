"""Lists the collectives of a compiled program, from its HLO text."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

KINDS = "all-gather|all-reduce|reduce-scatter|ragged-all-to-all|all-to-all|collective-permute|recv"
INSTRUCTION = re.compile(rf" = (?P<type>.*?) (?P<kind>{KINDS})(?P<start>-start)?\(")
SYNC_SCOPE = "diloco_sync"  # The name under which DiLoCo's conditionals are traced.
CALLED = re.compile(r"(?:body|calls|to_apply|true_computation|false_computation)=%([\w.\-]+)|_computations=\{(.*?)\}")


class Collective(NamedTuple):
    kind: str
    axes: str
    calls: int  # In one step.
    bytes: int  # Of one device in one step: the whole array that is gathered, reduced or exchanged.
    # A ragged all-to-all counts the buffer that receives, of which only the rows in use travel.


def collectives(hlo: str, sizes: Mapping[str, int], dcn_axes: str) -> list[Collective]:
    """`sizes` is the mesh's shape. `dcn_axes` names the transfers between TPU slices, which go through the hosts."""
    calls: Counter[tuple[str, str]] = Counter()
    volume: Counter[tuple[str, str]] = Counter()
    for line, times, when in _executed(hlo):
        match = INSTRUCTION.search(line)
        between_slices = re.search(r'_xla_megascale_transfer_type="(\w+)"', line)
        if not match or (match["kind"] == "recv" and not between_slices):
            continue
        kind, size = match["kind"], _result_bytes(match["type"], match["kind"] if match["start"] else None)
        if between_slices:
            key = between_slices[1].lower().replace("_", "-"), f"{dcn_axes} (between slices)"
        else:
            group = _first_group(line, math.prod(sizes.values()))
            places = np.unravel_index(group, tuple(sizes.values()))
            axes = " ".join(axis for axis, place in zip(sizes, places, strict=True) if len(set(place)) > 1)
            key = "reduce-scatter" if line.endswith(" scattered") else kind, axes
            size *= len(group) if kind == "reduce-scatter" else 1
        key = key[0], key[1] and key[1] + when
        calls[key] += times
        volume[key] += times * size
    return [Collective(*key, calls[key], size) for key, size in volume.most_common() if key[1]]


def _executed(hlo: str) -> Iterator[tuple[str, int, str]]:
    """Each instruction, with how often it runs in a step, and when if not in every step."""
    parts = re.split(r"^(?:ENTRY )?%([\w.\-]+) .*\{$", hlo, flags=re.MULTILINE)
    bodies = dict(zip(parts[1::2], parts[2::2], strict=True))

    def walk(name: str, times: int, fused: set[str], when: str) -> Iterator[tuple[str, int, str]]:
        for line in bodies[name].splitlines():
            # A collective that is fused into several matrix products appears in each, under one channel.
            if "chain_id" in line and (channel := re.search(r"channel_id=\d+", line)):
                if channel[0] in fused:
                    continue
                fused.add(channel[0])
            # On a TPU, a reduce-scatter can be a fusion of that name around an all-reduce and a slice.
            own = when or ", in a sync" * (SYNC_SCOPE in line)
            yield f"{line} scattered" if name.startswith("all-reduce-scatter") else line, times, own
            if re.search(r"-(done|update)\(", line):
                continue
            trips, syncs = _trips(line, bodies), " conditional(" in line and SYNC_SCOPE in line
            inner = when or (", in a sync" if syncs else ", in an extra round" if trips is None else "")
            for single, several in CALLED.findall(line):
                for called in [single] if single else re.findall(r"%([\w.\-]+)", several):
                    yield from walk(called, times * (trips or 1), fused, inner)

    return walk(re.findall(r"^ENTRY %(\S+)", hlo, re.MULTILINE)[0], 1, set(), "")


def _trips(line: str, bodies: Mapping[str, str]) -> int | None:
    """None if the data decides. Of such loops, only the rounds of overloaded experts hold collectives."""
    condition = re.search(r"condition=%([\w.\-]+)", line)
    if not condition:
        return 1
    stated = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
    limit = stated or re.search(r"s32\[\]\S* constant\((\d+)\)", bodies[condition[1]])
    return int(limit[1]) if limit else None


def _result_bytes(text: str, started: str | None) -> int:
    """The type of an operation that is only started holds its operands, then its results, then some flags."""
    arrays = [
        math.prod(int(side) for side in sides.split(",") if side) * int(bits or 8) // 8
        for bits, sides in re.findall(r"\b(?:pred|(?:bf|f|s|u)(\d+)\w*)\[([\d,]*)\]", re.sub(r"u32\[\]", "", text))
    ]
    paired = started and (text.startswith("((") or started in ("all-gather", "collective-permute"))
    return sum(arrays[len(arrays) // 2 :] if paired else arrays)


def _first_group(line: str, devices: int) -> list[int]:
    """The devices of one group, in any of XLA's three notations."""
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
    """[2,4]T(1,0): consecutive numbers in that shape, transposed."""
    shape = _numbers(text[text.index("[") : text.index("]")])
    order = re.search(r"T\(([\d,]+)\)", text)
    ids = np.arange(math.prod(shape)).reshape(shape)
    return (ids.transpose(_numbers(order[1])) if order else ids).ravel()


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
