"""Reads the HLO text of a compiled program."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

INSTRUCTION = re.compile(
    r"\s*(?P<root>ROOT )?%(?P<name>[\w.\-]+) = (?P<type>\(.*?\)|\S+) (?P<opcode>[\w\-]+)"
    r"\((?P<operands>.*?)\)(?P<attributes>, .*|)$"
)
CALLED = re.compile(r"(?:body|calls|to_apply|true_computation|false_computation)=(%[\w.\-]+)|_computations=\{(.*?)\}")
NAME = re.compile(r"%([\w.\-]+)")


@dataclass(frozen=True)
class Instruction:
    """One parsed line of HLO."""

    name: str
    type: str
    opcode: str
    operands: tuple[str, ...]
    attributes: str
    is_root: bool
    line: str

    @cached_property
    def bytes(self) -> int:
        """The size of the instruction's result."""
        return sum(array_bytes(self.type))

    @cached_property
    def called(self) -> list[str]:
        """The names of the computations that the instruction runs, other than a loop's condition."""
        return [name for found in CALLED.findall(self.attributes) for name in NAME.findall("".join(found))]

    @property
    def known_trips(self) -> int | None:
        """The number of a loop's iterations, if the compiler states it."""
        stated = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(stated[1]) if stated else None

    @property
    def source(self) -> str:
        """The JAX operation that the instruction came from, with its named scopes."""
        found = re.search(r'op_name="(.*?)"', self.attributes)
        return found[1] if found else ""


Computation = dict[str, Instruction]  # By name, in the order of the text.


class Module:
    """The computations of a compiled program, by name."""

    def __init__(self, text: str) -> None:
        parts = re.split(r"^(?:ENTRY )?%([\w.\-]+) .*\{$", text, flags=re.MULTILINE)
        self.computations = {name: _parsed(body) for name, body in zip(parts[1::2], parts[2::2], strict=True)}
        self.entry: str = re.findall(r"^ENTRY %(\S+)", text, re.MULTILINE)[0]

    def is_extra_round(self, loop: Instruction) -> bool:
        """Returns whether this loop runs only when experts are overloaded, once for each further exchange."""

        def exchanges(instruction: Instruction) -> bool:
            inner = (each for name in instruction.called for each in self.computations[name].values())
            return "all-to-all" in instruction.opcode or any(map(exchanges, inner))

        return loop.opcode == "while" and loop.known_trips is None and exchanges(loop)


def array_bytes(type: str) -> list[int]:
    """Returns the size of each array in an HLO type, such as `(f32[2,3]{1,0}, pred[])`."""
    return [
        math.prod(int(size) for size in sizes.split(",") if size) * int(bits or 8) // 8
        for bits, sizes in re.findall(r"\b(?:pred|(?:bf|f|s|u)(\d+)\w*)\[([\d,]*)\]", type)
    ]


def _parsed(body: str) -> Computation:
    return {
        found["name"]: Instruction(
            found["name"],
            found["type"],
            found["opcode"],
            tuple(NAME.findall(found["operands"])),
            found["attributes"],
            bool(found["root"]),
            found[0],
        )
        for found in map(INSTRUCTION.match, body.splitlines())
        if found
    }
