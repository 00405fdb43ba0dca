"""Chips, and the clusters that `compile_topology` names."""

import math
import re
from dataclasses import dataclass, field
from functools import cache

import yaml

from maxtext.configs.files import CONFIGS
from maxtext.errors import InputError, brief, suggestion

GIB = 2**30
GPUS_PER_NODE = 8
ALIASES = {"a3": "h100-8"}
MAX_DEVICES = 2**17


@dataclass(frozen=True)
class Chip:
    """An entry of configs/hardware.yml, which explains the fields."""

    name: str
    platform: str
    memory_gib: float
    bf16_tflops: float
    device_kinds: list[str]
    compiler_name: str
    chip_config: str = "default"
    cores_per_chip: int = 1
    shapes: str = ""
    more_shapes: str = ""
    large_vmem_kib: int | None = None
    flags: dict[str, str] = field(default_factory=dict)
    compute_capability: int | None = None

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * GIB)


@dataclass(frozen=True)
class Topology:
    """One TPU slice, or one GPU node."""

    chip: Chip
    shape: tuple[int, ...]  # In chips.

    @property
    def devices(self) -> int:
        return math.prod(self.shape) * (1 if self.chip.chip_config == "megacore" else self.chip.cores_per_chip)

    @property
    def chips_per_host(self) -> tuple[int, int, int]:
        return (2, 2, 1) if math.prod(self.shape) > 1 else (1, 1, 1)

    @property
    def wrap(self) -> tuple[bool, ...]:
        """Which axes are rings: all of a 3D slice of whole 4x4x4 cubes, and those of 16 in a 2D one."""
        if len(self.shape) == 3:
            return (all(side % 4 == 0 for side in self.shape),) * 3
        return *(side == 16 for side in self.shape), False


@cache
def chips() -> dict[str, Chip]:
    entries = yaml.safe_load((CONFIGS / "hardware.yml").read_text())
    return {name: Chip(name, **entry) for name, entry in entries.items()}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in chips().values() if device_kind in chip.device_kinds), None)


@cache
def named_topologies() -> dict[str, Topology]:
    found = {}
    for chip in chips().values():
        shapes = f"{chip.shapes} {chip.more_shapes}".split() if chip.platform == "tpu" else ["1", str(GPUS_PER_NODE)]
        for shape in map(_sides, shapes):
            found[f"{chip.name}-{math.prod(shape) * chip.cores_per_chip}"] = Topology(chip, shape)
    return found


def topology(name: str, slices: int = 1) -> Topology:
    known, wanted = named_topologies(), ALIASES.get(name.lower(), name.lower())
    family, _, size = wanted.partition("-")
    found = known.get(wanted)
    if family in chips() and "x" in chips()[family].shapes and re.fullmatch(r"[1-9]\d{0,2}(x[1-9]\d{0,2}){2}", size):
        found = Topology(chips()[family], _sides(size))
    if found is None:
        sizes = [other for other in known if other.startswith(f"{family}-")]
        hint = f" That chip has {brief(', '.join(sizes), 100)}" if sizes else f" The chips are {', '.join(chips())}."
        raise InputError(f"compile_topology={brief(name)} is not known.{suggestion(name, known)}{hint}")
    if found.devices * slices > MAX_DEVICES:
        raise InputError(f"compile_topology_num_slices={slices} of {name} is over the limit of {MAX_DEVICES} devices.")
    return found


def _sides(shape: str) -> tuple[int, ...]:
    return tuple(map(int, shape.split("x")))
