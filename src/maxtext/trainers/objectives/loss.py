"""The loss of one micro-batch, as sums. Nothing is divided until a step or an evaluation has all of its tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from maxtext import registry
from maxtext.configs.schema import Config
from maxtext.data.batch import Batch
from maxtext.kernels import cross_entropy, distillation
from maxtext.layers.part import Output
from maxtext.layers.statistics import StepTotals, TokenLoss
from maxtext.metrics.sources import SOURCES, by_source
from maxtext.models.aux import Aux, aux_of
from maxtext.models.transformer import Transformer
from maxtext.specs.layout import Layout
from maxtext.specs.model import ModelSpec
from maxtext.specs.objective import Objective, objective_of
from maxtext.trainers.objectives.frozen import Frozen
from maxtext.trainers.objectives.mtp import MultiTokenPrediction, later

Sums = dict[str, Any]
Fields = list[dict[str, Array]]  # For each objective, the arrays that its `batch_fields` gave.


class Prediction:
    """A model's outputs for one micro-batch."""

    def __init__(
        self, model: Transformer, batch: Batch, keys: Array | None = None, later_tokens: Sequence[Array] = ()
    ) -> None:
        self.model = model
        inputs = batch.inputs, batch.positions, batch.segments, batch.padding_mask
        self.hidden, self.mtp_hidden, self.aux = model(*inputs, keys, later_tokens)

    @cached_property
    def logits(self) -> Array:
        """All logits [sequence, token, vocab] in float32. Unlike the cross-entropy, this holds them at once."""
        return self.model.logits(self.hidden)

    def cross_entropy(self, hidden: Array, targets: Array, weights: Array, z_weight: float = 0.0) -> cross_entropy.Sums:
        """Returns the weighted sums of the tokens' losses, computed a tile of tokens at a time."""
        model = self.model
        return cross_entropy.cross_entropy(
            hidden, model.output_matrix, targets, weights, z_weight, model.spec.logits_cap, model.target
        )

    def next_token_loss(self, batch: Batch, z_weight: float) -> tuple[Array, Sums]:
        """Returns the summed cross-entropy plus z-loss, and the sums that are logged."""
        sums = self.cross_entropy(self.hidden, batch.targets, batch.loss_mask * batch.weight[:, None], z_weight)
        return _objective_and_logged(sums._asdict(), batch)

    def distillation_loss(
        self, batch: Batch, teacher: "Prediction", alpha: float, temperature: float, z_weight: float
    ) -> tuple[Array, Sums]:
        """Returns the summed objective of distillation, and the sums that are logged."""
        ours, theirs = (
            distillation.Head(each.hidden, each.model.output_matrix, each.model.spec.logits_cap)
            for each in (self, teacher)
        )
        weights = batch.loss_mask * batch.weight[:, None]
        sums = distillation.distillation(
            ours, theirs, batch.targets, weights, alpha, temperature, z_weight, self.model.target
        )
        return _objective_and_logged(sums._asdict(), batch)


def _objective_and_logged(sums: Sums, batch: Batch) -> tuple[Array, Sums]:
    """Divides what a loss kernel gives into the objective and the sums that are logged."""
    objective, by_token = sums.pop("objective"), sums.pop("by_token")
    if batch.sources is not None:
        sums[SOURCES] = by_source(by_token, batch.loss_mask * batch.weight[:, None], batch.sources)
    return objective, sums | {"tokens": batch.loss_mask.sum()}


class MicroBatchLoss(NamedTuple):
    sums: Sums
    aux: Aux


@dataclass(frozen=True)
class StepLoss:
    """Adds up the job's objective, multi-token prediction, and the losses that the model's parts return."""

    config: Config
    spec: ModelSpec
    layout: Layout  # Of one DiLoCo replica.
    skips_empty: bool = False  # Whether a batch may have no target, and its step must then update nothing.
    frozen_models: Mapping[str, Frozen] = field(default_factory=dict)
    previous_counts: Array | None = None  # See `StepTotals`.

    @cached_property
    def objectives(self) -> list[Objective]:
        chosen = objective_of(self.config)
        return [chosen, MultiTokenPrediction(self.config)] if self.spec.mtp_depth else [chosen]

    def totals(self, batch: Batch) -> StepTotals:
        """Returns the totals of a whole step's batch, from which each micro-batch knows its share of the loss."""
        tokens, divisor = batch.padding_mask.sum(-1).ravel(), jnp.maximum(batch.share.sum(), 1)
        return StepTotals(self.config, self.spec, self.layout, tokens, divisor, self.previous_counts)

    def fields(self, batch: Batch) -> tuple[Fields, Fields]:
        """Returns the objectives' fields for a step: the scalars, and those that lead with [micro-batch, sequence]."""
        scalars, arrays = [], []
        for objective in self.objectives:
            with registry.plugin_errors():
                own = {name: jnp.asarray(value) for name, value in objective.batch_fields(batch).items()}
            for name, value in own.items():
                if value.ndim and value.shape[:2] != batch.share.shape:
                    problem = f"{name} must be a scalar or lead with {batch.share.shape}, and is {value.shape}"
                    raise registry.fault(objective.batch_fields, problem)
            scalars.append({name: value for name, value in own.items() if not value.ndim})
            arrays.append({name: value for name, value in own.items() if value.ndim})
        return scalars, arrays

    def __call__(
        self, model: Transformer, batch: Batch, keys: Array, fields: Fields, totals: StepTotals
    ) -> tuple[Array, MicroBatchLoss]:
        """Returns one micro-batch's share of the loss, times the step's divisor."""
        later_tokens = [later(batch, batch.inputs, depth) for depth in range(1, self.spec.mtp_depth + 1)]
        frozen = {name: Prediction(*each.beside(model, batch)) for name, each in self.frozen_models.items()}
        prediction = Prediction(model, batch, keys, later_tokens)
        with registry.plugin_errors():
            total, sums = self.objectives[0].next_token_loss(prediction, batch, frozen)

        aux = dict(prediction.aux)
        for objective, own_fields in zip(self.objectives, fields, strict=True):
            with registry.plugin_errors():
                output = objective.forward(prediction, batch, own_fields, frozen)
            if not isinstance(output, Output) or output.value is not None:
                raise registry.fault(objective.forward, "it must give Output(losses={...}, metrics={...})")
            for name, each in aux_of(objective.forward, output, batch.loss_mask * batch.weight[:, None]).items():
                if name in aux:
                    raise registry.fault(objective.forward, f"a part reports {name} too. Give this another name")
                reduction = each.reduction
                if isinstance(reduction, TokenLoss):
                    reduction = replace(reduction, over_targets=True)
                aux[name] = replace(each, values=each.values[None], reduction=reduction)

        for each in aux.values():
            total += each.reduction.loss(each.values, batch.padding_mask.sum(-1), totals)
        return total, MicroBatchLoss(sums, aux)
