"""Turns what a step measures of its layers into metrics, and finds where a step that is not finite went wrong."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from maxtext.specs.model import ModelSpec


class Tensor(NamedTuple):
    """One layer's slice of a stacked weight, or a weight outside the layers."""

    layer: int | None
    name: str

    def __str__(self) -> str:
        return self.name if self.layer is None else f"{self.name} in layer {self.layer}"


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
    weight_squares: Any  # After the step, for each of the `tensors` of `weights`.
    gradient_squares: Any  # For each of the `tensors` of `trained`.
    outputs: Mapping[str, Any]  # The summary of `MeanSquare`.
    # The rest is empty without record_internal_nn_metrics.
    norms: Mapping[str, Any] = field(default_factory=dict)  # By the metric's name, a value for each layer.
    expert_counts: Mapping[int, Any] = field(default_factory=dict)  # By routed layer.

    def record(self) -> dict[str, float]:
        """Returns the metrics `layers/NN/*`. Those that are not finite are left out, so that they end no run."""
        record: dict[str, float] = {}
        for number in range(len(self.model.every_layer) if self.norms else 0):
            own = {name: values[number] for name, values in self.norms.items()}
            if tokens := self.outputs["tokens"]:
                own["activation_rms"] = math.sqrt(self.outputs["sums"][number] / tokens)
            if any(counts := self.expert_counts.get(number, ())):
                even = sum(counts) / len(counts)
                own |= {"expert_load_max": max(counts) / even, "expert_load_min": min(counts) / even}
            record |= {f"layers/{number:02}/{name}": value for name, value in own.items() if math.isfinite(value)}
        return record

    def first_fault(self, loss: float, gradient_norm: float) -> str | None:
        """Names the first tensor whose norm is not finite, if there is one. `loss` is the step's whole objective."""
        measured = self._in_order(loss, updated=math.isfinite(gradient_norm))
        return next((name for name, value in measured if not math.isfinite(value)), None)

    def _in_order(self, loss: float, updated: bool) -> Iterator[tuple[str, float]]:
        """Yields what the step has measured, in the order in which it reads or computes those tensors."""
        weights = self._forwards(self.weights, self.weight_squares)
        if not updated:
            yield from ((f"the weight {tensor}, before this step", value) for tensor, value in weights)
        for number, value in enumerate(self.outputs["sums"]):
            yield f"the output of layer {number}", value
        yield "the logits or a term of the loss, as every layer's output is finite", loss
        for tensor, value in reversed(self._forwards(self.trained, self.gradient_squares)):
            yield f"the gradient of {tensor}", value
        for tensor, value in weights:
            yield f"the update of {tensor}", value

    def _forwards(self, names: Iterable[str], values: Iterable[float]) -> list[tuple[Tensor, float]]:
        """Pairs tensors with their values, and sorts them as the forward pass meets the layers and their sublayers."""
        layers = self.model.every_layer

        def place(pair: tuple[Tensor, float]) -> tuple[int, int]:
            number, name = pair[0]
            if number is None:
                return -1 if name.startswith("embedding") else len(layers), name == "head"
            stacks = [stack for x in layers[number].sublayers for stack in (x.pre_norm, x.stack, x.post_norm)]
            stack = name.partition(".")[0]
            return number, stacks.index(stack) if stack in stacks else -1

        return sorted(zip(tensors(self.model, names), values, strict=True), key=place)
