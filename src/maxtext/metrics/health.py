"""Turns what a step measures of its layers into metrics."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

from maxtext.specs.model import ModelSpec


class Tensor(NamedTuple):
    """One layer's slice of a stacked weight, or a weight outside the layers."""

    layer: int | None
    name: str


def tensors(model: ModelSpec, names: Iterable[str]) -> list[Tensor]:
    """Lists the tensors of these weights, in the order of the names and then of the layers."""
    return [
        Tensor(layer, name.removeprefix("layers."))
        for name in names
        for layer in (model.owners[name.split(".")[1]] if name.startswith("layers.") else [None])
    ]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Health:
    """A step's measurements. They are arrays in the step, and lists on the host. DiLoCo takes the replicas' mean."""

    model: ModelSpec = field(metadata={"static": True})
    weights: tuple[str, ...] = field(metadata={"static": True})
    trained: tuple[str, ...] = field(metadata={"static": True})  # The weights whose gradient is computed.
    weight_squares: Any  # For each of the `tensors` of `weights`.
    gradient_squares: Any  # For each of the `tensors` of `trained`.
    stream: Mapping[str, Any]  # The summary of `StreamSquares`.
    # The rest is empty without record_internal_nn_metrics.
    norms: Mapping[str, Any] = field(default_factory=dict)  # By the metric's name, a value for each layer.
    expert_counts: Mapping[int, Any] = field(default_factory=dict)  # By routed layer.

    def with_layers(self, norms: Mapping[str, Any], counts: Mapping[int, Any]) -> "Health":
        return replace(self, norms=norms, expert_counts=counts)

    def record(self) -> dict[str, float]:
        """Returns the metrics `layers/NN/*`. Those that are not finite are left out, so that they end no run."""
        record: dict[str, float] = {}
        for number, layer in enumerate(self.model.every_layer if self.norms else ()):
            own = {name: values[number] for name, values in self.norms.items()}
            if tokens := self.stream["tokens"]:
                last = self.model.roles.index(layer.sublayers[-1].role)
                own["activation_rms"] = math.sqrt(self.stream["squares"][number][last] / tokens)
            if any(counts := self.expert_counts.get(number, ())):
                even = sum(counts) / len(counts)
                own |= {"expert_load_max": max(counts) / even, "expert_load_min": min(counts) / even}
            record |= {f"layers/{number:02}/{name}": value for name, value in own.items() if math.isfinite(value)}
        return record
