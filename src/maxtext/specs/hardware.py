"""Chips, and the clusters that `compile_topology` names."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Real

from pydantic import TypeAdapter, ValidationError

from maxtext.configs.files import CONFIGS, read_table, read_yaml
from maxtext.configs.nodes import GPUS_PER_NODE
from maxtext.errors import InputError, brief, suggestion
from maxtext.storage.paths import user_path

GIB = 2**30
ALIASES = {"a3": "a3-highgpu-8g"}
MAX_DEVICES = 2**17
FRACTIONS = ("best_matmul", "best_8_bit_matmul", "power_share")  # Among the figures of a chip.
GPU_SHARE = 0.9  # Of a GPU's memory, for JAX. NCCL's buffers and the CUDA context lie in the rest.
SHARE_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


@dataclass(frozen=True)
class Chip:
    """An entry of configs/hardware.yml, which explains the fields."""

    name: str
    platform: str
    memory_gib: float
    bf16_tflops: float
    device_kinds: list[str] = field(default_factory=list)
    compiler_name: str = ""
    chip_config: str = "default"
    cores_per_chip: int = 1
    shapes: str = ""
    more_shapes: str = ""
    large_vmem_kib: int | None = None
    flags: dict[str, str] = field(default_factory=dict)
    compute_capability: int | None = None
    nominal_gb: float | None = None
    fp8_tflops: float | None = None
    int8_tflops: float | None = None
    best_matmul: float = 0.8
    best_8_bit_matmul: float = 0.72
    mxu_side: int = 0
    power_share: float = 1.0
    throttles: bool = True
    hbm_gb_per_s: float = 0.0
    link_gb_per_s: float = 0.0
    torus_sides: int = 0
    gpus_per_node: int = GPUS_PER_NODE
    fabric_chips: int = 0  # 0: one node.
    scale_out_gb_per_s: float = 0.0
    machines: dict[str, float] = field(default_factory=dict)

    @property
    def devices(self) -> int:
        """The number of JAX devices in one chip."""
        return 1 if self.chip_config == "megacore" else self.cores_per_chip

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * GIB)

    @property
    def usable_bytes(self) -> int:
        """The bytes that this trainer can allocate on one device."""
        return int(self.memory_bytes * gpu_share()) if self.platform == "gpu" else self.memory_bytes


@dataclass(frozen=True)
class Topology:
    """One TPU slice, or one GPU node."""

    chip: Chip
    shape: tuple[int, ...]  # In chips.

    @property
    def devices(self) -> int:
        return math.prod(self.shape) * self.chip.devices

    @property
    def chips_per_host(self) -> tuple[int, int, int]:
        return (2, 2, 1) if math.prod(self.shape) > 1 else (1, 1, 1)

    @property
    def wrap(self) -> tuple[bool, ...]:
        """Whether each axis is a ring: all of a 3D slice of whole 4x4x4 cubes, and those of 16 in a 2D one."""
        if len(self.shape) == 3:
            return (all(size % 4 == 0 for size in self.shape),) * 3
        return *(size == 16 for size in self.shape), False


def gpu_share() -> float:
    """Returns the share of a GPU's memory that JAX takes, which one of JAX's variables can set."""
    given = {name: os.environ[name] for name in SHARE_VARIABLES if os.environ.get(name)}
    if len(given) > 1:
        raise InputError(f"JAX refuses {' together with '.join(given)}. Unset one.")
    for name, text in given.items():
        if not re.fullmatch(r"\d{0,2}\.?\d+", text.strip()) or not float(text):
            raise InputError(f"The variable {name}={brief(text)} must be a fraction, such as {GPU_SHARE}.")
        return float(text)
    return GPU_SHARE


@cache
def chips() -> dict[str, Chip]:
    entries = read_table(CONFIGS / "hardware.yml")
    return {name: Chip(name, **entry) for name, entry in entries.items()}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in chips().values() if device_kind in chip.device_kinds), None)


@cache
def named_topologies() -> dict[str, Topology]:
    found = {}
    for chip in chips().values():
        shapes = (
            f"{chip.shapes} {chip.more_shapes}".split() if chip.platform == "tpu" else ["1", str(chip.gpus_per_node)]
        )
        for shape in map(_dimensions, shapes):
            found[f"{chip.name}-{math.prod(shape) * chip.cores_per_chip}"] = Topology(chip, shape)
        for machine, rate in chip.machines.items():
            gpus = int(machine.rpartition("-")[2].removesuffix("g"))
            found[machine] = Topology(replace(chip, scale_out_gb_per_s=rate), (gpus,))
    return found


def topology(name: str, slices: int = 1) -> Topology:
    """Returns one slice or node of the compile_topology `name`, of which the job has `slices`."""
    known, wanted = named_topologies(), ALIASES.get(name.lower(), name.lower())
    family, _, size = wanted.partition("-")
    found = known.get(wanted)
    if family in chips() and "x" in chips()[family].shapes and re.fullmatch(r"[1-9]\d{0,2}(x[1-9]\d{0,2}){2}", size):
        found = Topology(chips()[family], _dimensions(size))
    if found is None:
        sizes = [other for other in known if other.startswith(f"{family}-")]
        hint = f" That chip has {brief(', '.join(sizes), 100)}" if sizes else f" The chips are {', '.join(chips())}."
        raise InputError(f"compile_topology={brief(name)} is not known.{suggestion(name, known)}{hint}")
    if found.devices * slices > MAX_DEVICES:
        raise InputError(f"compile_topology_num_slices={slices} of {name} is over the limit of {MAX_DEVICES} devices.")
    return found


def own_topology(file: str) -> Topology:
    """Returns one node of the chip that a user's file describes."""
    path = user_path(file)
    given = {"name": path.stem} | read_yaml(path)
    if len(given) == 2 and isinstance(entry := [*given.values()][-1], dict):  # Under its name, as in hardware.yml.
        given = {"name": [*given][-1]} | entry
    given["platform"] = str(given.get("platform", "gpu")).lower()
    if given["platform"] not in ("gpu", "tpu"):
        raise InputError(f"{file}: platform must be gpu or tpu.")
    if unknown := given.keys() - Chip.__annotations__.keys():
        key = min(unknown)
        raise InputError(f"{file}: {brief(key)} is not a figure of a chip.{suggestion(key, Chip.__annotations__)}")
    try:
        chip = TypeAdapter(Chip).validate_python(given)
    except ValidationError as error:
        raise InputError(f"{file}: {error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from error
    if need := next(unmet_needs(chip), None):
        raise InputError(f"{file} needs {need}. {CONFIGS / 'hardware.yml'} explains it.")
    for key in FRACTIONS:
        if getattr(chip, key) > 1:
            raise InputError(f"{file}: {key} is a fraction, such as 0.8.")
    return Topology(chip, (chip.gpus_per_node,))


def unmet_needs(chip: Chip) -> Iterator[str]:
    """Yields a phrase for each figure of a user's chip that the planner cannot work with."""
    rates = "bf16_tflops", "hbm_gb_per_s", "link_gb_per_s", "scale_out_gb_per_s"
    for key in ("memory_gib", *rates, "gpus_per_node", "cores_per_chip", *FRACTIONS):
        if not (isinstance(value := getattr(chip, key), Real) and 0 < float(value) < math.inf):
            yield f"a positive {key}"
    for key in ("nominal_gb", "fp8_tflops", "int8_tflops", "torus_sides", "fabric_chips"):
        if not (isinstance(value := getattr(chip, key) or 0, Real) and 0 <= float(value) < math.inf):
            yield f"a positive {key}, or none"


def _dimensions(shape: str) -> tuple[int, ...]:
    return tuple(map(int, shape.split("x")))
