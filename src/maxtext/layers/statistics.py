"""The named losses and metrics that parts and objectives return, and how each is reduced. No JAX is imported.

A statistic is first reduced within each sequence. The step keeps those rows apart until it has all of its sequences, so
neither the mesh nor the number of micro-batches changes a result.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from maxtext.configs.schema import Config
from maxtext.specs.layout import Layout
from maxtext.specs.model import ModelSpec


class StepTotals(NamedTuple):
    """What is known of a step before its first micro-batch runs. Under DiLoCo, this describes one replica."""

    config: Config
    model: ModelSpec
    layout: Layout
    tokens: Any  # [sequence]: the tokens that are not padding, for all sequences of the step.
    divisor: Any  # The divisor of the cross-entropy, which is usually the number of targets.
    previous_counts: Any = None  # [routed layer, expert]: the previous step's choices, if the balancing loss uses them.


@dataclass(frozen=True)
class Reduction:
    """How a statistic becomes a term of the loss, logged values, or a change of weights.

    `rows` is always [layer, sequence, n], for the layers that reported the statistic.
    """

    is_loss: ClassVar[bool] = False
    # How DiLoCo's replicas combine their summaries. "max" also says that rows combine by maximum, and not by sum.
    combines: ClassVar[Literal["mean", "sum", "max"]] = "mean"
    # If true, the values are [sequence, token]. Otherwise the part has already reduced them to [sequence, n].
    per_token: ClassVar[bool] = True

    @property
    def identity(self) -> float:
        """The value of a row that changes no result."""
        return -math.inf if self.combines == "max" else 0.0

    def by_sequence(self, values: Any, mask: Any) -> Any:
        """Reduces float32 values [sequence, token] to [sequence, n]. `mask` weighs the tokens, and is 0 on padding."""
        return _masked(values * mask, mask, 0.0).sum(1, keepdims=True)

    def loss(self, rows: Any, tokens: Any, step: StepTotals) -> Any:
        """Returns one micro-batch's share of the loss, times `step.divisor`. `tokens` counts each sequence's."""
        return 0.0

    def summary(self, rows: Any, step: StepTotals) -> dict[str, Any]:
        """Reduces the rows of a whole step on the device, to the few arrays that the host needs."""
        raise NotImplementedError

    def record(self, name: str, summary: Mapping[str, Any], layers: Sequence[int], config: Config) -> dict[str, float]:
        """Returns the metrics to log, from a summary whose arrays have become numbers and lists."""
        return {name: summary["value"]}

    def loss_names(self, name: str) -> tuple[str, ...]:
        """Returns the names in the record whose values add to the logged loss."""
        return (name,) if self.is_loss else ()

    def new_weights(
        self, rows: Any, layers: Sequence[int], step: StepTotals, old: Any, new: Any, skipped: Any
    ) -> dict[str, Any]:
        """Returns weights that replace the optimizer's `new` ones. `skipped` is 1 if the step's update was skipped."""
        return {}


class Statistic(NamedTuple):
    values: Any
    reduction: Reduction


@dataclass(frozen=True)
class TokenLoss(Reduction):
    """A weighted loss that is summed over the layers, and averaged over the step's tokens or targets."""

    weight: float
    over_targets: bool = False
    is_loss = True

    def loss(self, rows: Any, tokens: Any, step: StepTotals) -> Any:
        return self.weight * rows.sum() * (step.divisor / self.divisor(step))

    def summary(self, rows: Any, step: StepTotals) -> dict[str, Any]:
        return {"value": rows.sum() / self.divisor(step)}

    def record(self, name: str, summary: Mapping[str, Any], layers: Sequence[int], config: Config) -> dict[str, float]:
        return {name: self.weight * summary["value"], f"{name}_unscaled": summary["value"]}

    def divisor(self, step: StepTotals) -> Any:
        return step.divisor if self.over_targets else step.tokens.sum().clip(min=1)


class TokenMean(Reduction):
    combines = "sum"

    def by_sequence(self, values: Any, mask: Any) -> Any:
        import jax.numpy as jnp

        return jnp.concatenate([super().by_sequence(values, mask), mask.sum(1, keepdims=True)], axis=1)

    def summary(self, rows: Any, step: StepTotals) -> dict[str, Any]:
        return {"total and count": rows.sum((0, 1))}

    def record(self, name: str, summary: Mapping[str, Any], layers: Sequence[int], config: Config) -> dict[str, float]:
        total, count = summary["total and count"]
        return {name: total / count} if count else {}


class TokenSum(Reduction):
    combines = "sum"

    def summary(self, rows: Any, step: StepTotals) -> dict[str, Any]:
        return {"value": rows.sum()}


class TokenMax(Reduction):
    combines = "max"

    def by_sequence(self, values: Any, mask: Any) -> Any:
        return _masked(values, mask, -math.inf).max(1, keepdims=True)

    def summary(self, rows: Any, step: StepTotals) -> dict[str, Any]:
        return {"value": rows.max()}

    def record(self, name: str, summary: Mapping[str, Any], layers: Sequence[int], config: Config) -> dict[str, float]:
        return {} if summary["value"] == -math.inf else {name: summary["value"]}


def Loss(values: Any, weight: float = 1.0) -> Statistic:
    """A term of the objective: `weight` times the mean of values [sequence, token], summed over the layers."""
    if not isinstance(weight, int | float):
        raise TypeError("the weight of a Loss must be a Python number. Multiply the values by anything that varies")
    return Statistic(values, TokenLoss(float(weight)))


def Mean(values: Any) -> Statistic:
    """A metric: the mean of values [sequence, token] over the step's tokens and the layers that report it."""
    return Statistic(values, TokenMean())


def Sum(values: Any) -> Statistic:
    """A metric: the sum of values [sequence, token] over the step's tokens and the layers that report it."""
    return Statistic(values, TokenSum())


def Max(values: Any) -> Statistic:
    """A metric: the largest of values [sequence, token] over the step's tokens and the layers that report it."""
    return Statistic(values, TokenMax())


def _masked(values: Any, mask: Any, fill: float) -> Any:
    """Replaces the values where the mask is 0, as those of padding may not be finite."""
    import jax.numpy as jnp

    return jnp.where(mask != 0, values, fill)
