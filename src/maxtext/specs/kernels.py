"""The choices that change a step's speed and memory, and what a part is told when it chooses its kernel."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from maxtext.configs.schema import Speed
from maxtext.errors import InputError
from maxtext.specs.hardware import Chip
from maxtext.specs.layout import Layout
from maxtext.specs.model import ModelSpec
from maxtext.specs.pipeline import Pipeline
from maxtext.specs.remat import RematPolicy


@dataclass(frozen=True)
class KernelRequest:
    """The job and the devices for which kernels are chosen."""

    config: Speed
    layout: Layout
    platform: str
    chip: Chip | None  # None if hardware.yml does not have it.
    has_tokamax: bool

    @property
    def suits_tokamax(self) -> bool:
        """Whether the chip is a Hopper or Blackwell GPU. Tokamax's kernels for Ampere must be asked for."""
        return bool(self.chip and 90 <= (self.chip.compute_capability or 0) < 110)

    def tokamax_needs(self, model: ModelSpec) -> dict[str, bool]:
        """Returns the requirements of Tokamax's GPU kernels, each with whether it is met."""
        return {
            "a GPU": self.platform == "gpu",
            "dtype=bfloat16": model.dtype == "bfloat16",
            "Tokamax, which the cuda extra has under Python 3.12 or later": self.has_tokamax,
        }


def require(setting: str, needs: Mapping[str, bool], instead: str) -> None:
    """Refuses a setting that names a kernel whose requirements are not all met."""
    if unmet := [need for need, met in needs.items() if not met]:
        raise InputError(f"{setting} needs {'; '.join(unmet)}. Use {instead}.")


@dataclass(frozen=True)
class SplashTiles:
    sizes: tuple[tuple[str, int], ...]  # Under the library's names.
    layouts: tuple[tuple[str, str], ...]
    fused_backward: bool

    @property
    def multiple(self) -> int:
        """The multiple to which sequences are padded."""
        return math.lcm(*(size for _, size in self.sizes))


@dataclass(frozen=True)
class Quantization:
    """How the operands of matmuls are rounded. Unlike the rest of `Tuning`, this changes the results."""

    name: str = ""
    weights: str = "absmax"  # How each operand's range is found.
    activations: str = "absmax"
    gradients: str = "absmax"

    @property
    def by_transformer_engine(self) -> bool:
        return self.name.startswith("te_")

    @property
    def of_experts(self) -> "Quantization":
        """The quantization of routed experts. They do not use Transformer Engine, and take Qwix's nearest recipe."""
        if not self.by_transformer_engine:
            return self
        return replace(self, name="" if self.name == "te_no_quant" else "fp8_full")


@dataclass(frozen=True)
class Tuning:
    """The choices that change speed and memory, but not what is computed."""

    platform: str
    scan_layers: bool
    remat_policy: str
    remat: RematPolicy | None
    rows_per_pass: int  # The sequences of a micro-batch on each device, with the devices that share them.
    loss_tiles: int | None  # None selects the reference loss.
    tiles_span_sequences: bool
    context: str = ""  # See `splits.context_strategy`.
    pipeline: Pipeline | None = None
    quantization: Quantization = Quantization()
    overlap: str = ""  # How tensor-parallel transfers overlap matmuls: "ring", or Transformer Engine's "mlp" or "full".
    max_segments: int = -1
    cores: int = 1
    sums_replicas_once: bool = False  # The data axis adds up gradients after all micro-batches, and not in each.
    remarks: tuple[str, ...] = ()

    # The parts set the rest, in `Part.tuned`.
    attention: str = ""  # "dot_product", "blocked", "splash", "tokamax", "cudnn" or "cudnn_te"
    splash: SplashTiles | None = None
    experts: str | None = None  # "plain", "small tiles", "large tiles", "tokamax" or "megablox"
    exchange: str = "padded"  # How expert parallelism sends tokens within a node: "padded" or "ragged".
    expert_nodes: int = 1  # The nodes or slices that the expert axis spans.
    delta_chunk: int = 0
    delta_kernel: str = "chunked"  # "chunked", "tokamax" or "mosaic"
    other_kernels: tuple[tuple[str, Hashable], ...] = ()

    @property
    def uses_transformer_engine(self) -> bool:
        return self.quantization.by_transformer_engine or self.attention == "cudnn_te"

    def with_kernel(self, operation: str, choice: Hashable) -> "Tuning":
        """Returns a copy with a part's choice for an operation that has no field here. A run prints both."""
        return replace(self, other_kernels=tuple({**dict(self.other_kernels), operation: choice}.items()))

    def kernel(self, operation: str) -> Any:
        """Returns the choice that `with_kernel` made."""
        return dict(self.other_kernels)[operation]

    def with_remark(self, text: str) -> "Tuning":
        """Returns a copy with one more thing that the user should know about the choices."""
        return self if text in self.remarks else replace(self, remarks=(*self.remarks, text))

    def __str__(self) -> str:
        by_library = {"tokamax": " by Tokamax", "mosaic": " by Mosaic GPU"}.get(self.delta_kernel, "")
        routed = self.quantization.of_experts.name if self.experts else ""
        phrases = {
            f"{self.attention} attention": self.attention,
            f"delta rule in chunks of {self.delta_chunk}{by_library}": self.delta_chunk,
            **{f"{operation}: {choice}": True for operation, choice in self.other_kernels},
            f"{self.experts} for experts": self.experts,
            f"loss in {self.loss_tiles} tile(s)" if self.loss_tiles else "plain loss": True,
            "scanned layers" if self.scan_layers else "unrolled layers": True,
            f"remat_policy={self.remat_policy}": True,
            f"rows_per_pass={self.rows_per_pass}": True,
            f"micro-batches on {self.cores} cores": self.cores > 1,
            f"context by {self.context}": self.context,
            str(self.pipeline): self.pipeline,
            "ragged all-to-all": self.exchange == "ragged",
            f"experts on {self.expert_nodes} nodes": self.expert_nodes > 1,
            f"{self.quantization.name} projections": self.quantization.name,
            f"{routed} routed experts": routed,
            f"{self.overlap} overlap": self.overlap,
        }
        return "\n".join((", ".join(text for text, applies in phrases.items() if applies), *self.remarks))
