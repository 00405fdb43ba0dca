"""The loss of multi-token prediction. At position i, the layer of depth k reads token i + k and predicts the next."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from maxtext.data.batch import Batch
from maxtext.layers.part import Output
from maxtext.layers.statistics import Statistic, TokenLoss
from maxtext.specs.objective import Objective


class MtpLoss(TokenLoss):
    """A loss whose values are already each sequence's share of the step's mean."""

    per_token = False

    def divisor(self, step: Any) -> Any:
        return 1


class MultiTokenPrediction(Objective):
    """The mean cross-entropy over the targets of all MTP layers together."""

    def batch_fields(self, batch: Batch) -> Mapping[str, Array]:
        depths = range(1, self.config.mtp_num_layers + 1)
        targets = sum(later(batch, batch.loss_mask, depth).sum() for depth in depths)
        return {"targets": jnp.maximum(targets, 1)}

    def forward(self, prediction: Any, batch: Batch, fields: Mapping[str, Any], frozen: Mapping[str, Any]) -> Output:
        total = jnp.zeros(())
        for depth, hidden in enumerate(prediction.mtp_hidden, start=1):
            weights = later(batch, batch.loss_mask, depth) * batch.weight[:, None]
            total += prediction.cross_entropy(hidden, later(batch, batch.targets, depth), weights).objective
        sequences = len(batch.inputs)
        shares = jnp.full((sequences, 1), total / fields["targets"] / sequences)
        return Output(losses={"mtp_loss": Statistic(shares, MtpLoss(self.config.mtp_loss_scaling_factor))})


def later(batch: Batch, values: Array, steps: int) -> Array:
    """Returns, at each position, the value so many positions on in the same document, and otherwise 0."""

    def shifted(x: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, steps)])[..., steps:]

    if batch.segments is None:
        return shifted(values)
    return jnp.where(shifted(batch.segments) == batch.segments, shifted(values), jnp.zeros((), values.dtype))
