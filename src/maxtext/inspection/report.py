"""Formats the result of compiling a job as a table, as JSON and as a page."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from maxtext import pages
from maxtext.inspection.collectives import Collective
from maxtext.storage.outputs import write_report

SOURCES_SHOWN = 5


@dataclass
class CompileReport:
    """The memory, FLOPs and traffic of one compiled training step."""

    target: str
    mesh: dict[str, int]
    parameters: int
    tokens_per_step: int
    kernels: str
    capacity_bytes_per_device: int
    peak_bytes_per_device: int
    weight_bytes_per_device: int
    optimizer_bytes_per_device: int
    model_flops_per_step: float
    matmul_flops_per_step: float
    host_bytes_per_device: int = 0
    collectives: list[Collective] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    remat_policy: str = ""  # The policy that was compiled, after any fallback.
    # These are for one device and one step under an ordinary load. They are None if not known for this target.
    bytes_outside_matmuls: int | None = None
    largest_sources: list[dict[str, Any]] = field(default_factory=list)  # Each has `operation`, `result` and `bytes`.
    kernel_launches: int | None = None
    bytes_between_nodes: int | None = None
    least_seconds: dict[str, float] = field(default_factory=dict)  # See `specs.roofline.least_seconds`.
    mfu_ceiling: float | None = None  # A fraction.

    @property
    def fits(self) -> bool:
        return self.peak_bytes_per_device <= self.capacity_bytes_per_device

    @property
    def activation_bytes_per_device(self) -> int:
        """The peak less the weights and the optimizer state: activations, gradients and gathered weights."""
        return max(self.peak_bytes_per_device - self.weight_bytes_per_device - self.optimizer_bytes_per_device, 0)

    def rows(self) -> list[tuple[str, str]]:
        """Returns the labels and values of the table."""
        mesh = " x ".join(f"{axis} {size}" for axis, size in self.mesh.items() if size > 1) or "one device"
        peak, capacity = self.peak_bytes_per_device, self.capacity_bytes_per_device
        verdict = "fits" if self.fits else "DOES NOT FIT"
        rows = [
            ("Target", f"{self.target}: {mesh}"),
            ("Job", f"{self.parameters:,} parameters, {self.tokens_per_step:,} tokens a step"),
            ("Kernels", self.kernels),
            ("Peak memory a device", f"{size(peak)} of {size(capacity)} ({peak / capacity:.0%}): {verdict}"),
            ("  weights", size(self.weight_bytes_per_device)),
            ("  optimizer state", size(self.optimizer_bytes_per_device)),
            ("  activations, gradients", size(self.activation_bytes_per_device)),
        ]
        if self.host_bytes_per_device:
            rows.append(("Host memory a device", size(self.host_bytes_per_device)))
        return [
            *rows,
            ("FLOPs a step", f"{self.model_flops_per_step:.3e} for the model, without recomputation"),
            ("", f"{self.matmul_flops_per_step:.3e} compiled, with recomputation, less those inside kernels"),
            ("Collectives a step", "calls, and bytes a device" if self.collectives else "none listed"),
            *((f"  {each.kind}", _moved(each)) for each in self.collectives),
            *self._time_rows(),
            *(("Note", note) for note in self.notes),
        ]

    def _time_rows(self) -> Iterator[tuple[str, str]]:
        def taking(name: str) -> str:
            return f", {1e3 * self.least_seconds[name]:,.0f} ms or more" if self.least_seconds.get(name) else ""

        if self.bytes_outside_matmuls is not None:
            yield "Bytes outside matmuls", f"{gigabytes(self.bytes_outside_matmuls)} a device{taking('memory')}"
            for source in self.largest_sources[:SOURCES_SHOWN]:
                yield f"  {gigabytes(source['bytes'])}", f"{source['operation']} -> {source['result']}"
            yield "Kernel launches a step", f"{self.kernel_launches:,}"
        if self.bytes_between_nodes:
            yield "Bytes between nodes", f"{gigabytes(self.bytes_between_nodes)} a device{taking('network')}"
        if self.mfu_ceiling is not None:
            yield "MFU ceiling", f"{self.mfu_ceiling:.1%}, as the model's own FLOPs take{taking('matmuls')[1:]}"

    def __str__(self) -> str:
        return "\n".join(f"{label:<26}{value}" for label, value in self.rows())

    def write(self, path: Path) -> None:
        """Writes a page if the path ends in .html, and otherwise JSON."""
        write_report(path, self._page() if path.suffix.lower() == ".html" else self._json())

    def _json(self) -> str:
        derived = {"fits": self.fits, "activation_bytes_per_device": self.activation_bytes_per_device}
        collectives = [each._asdict() for each in self.collectives]
        return json.dumps(asdict(self) | derived | {"collectives": collectives}, indent=2) + "\n"

    def _page(self) -> str:
        return pages.summary_page("train_compile", self.target, self.rows())


def _moved(collective: Collective) -> str:
    bound = "at most " if collective.kind.startswith("ragged") else ""
    return f"over {collective.axes}: {collective.calls:,}, {bound}{size(collective.bytes)}"


def size(count: float) -> str:
    """Formats a number of bytes in binary units, such as GiB."""
    unit = max(min((int(count).bit_length() - 1) // 10, 4), 0)
    return f"{count / 1024**unit:.{2 if unit else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[unit]}"


def gigabytes(count: float) -> str:
    """Formats traffic in powers of ten, as the rates of memory and networks are given."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.3g} MB"
