"""The objective of some rows, as sums. Nothing is divided until a step or an evaluation has all of its tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.data.batch import Batch
from maxtext.kernels.cross_entropy import cross_entropy
from maxtext.layers.moe.router import RouterSums
from maxtext.models.transformer import Transformer
from maxtext.parallel.rules import all_entries
from maxtext.specs.balancing import Balancing
from maxtext.trainers import prediction
from maxtext.trainers.balancing import balance_divisor, balance_terms

Sums = dict[str, Array]
LARGEST_LOGITS = "largest_logits"  # [layer, head]. Of all the sums, it alone is a maximum.


class Totals(NamedTuple):
    """Of a whole step. They follow from its batch, so each pass knows its share of the objective."""

    divisor: Array  # Of the cross-entropy.
    balance_divisor: Array
    mtp_divisor: Array | int = 1


@dataclass(frozen=True)
class Loss:
    z_weight: float
    balancing: Balancing | None
    mtp_depth: int = 0
    mtp_weight: float = 0.0
    skips_empty: bool = False  # Whether a batch may have no target, and its step must then update nothing.

    def totals(self, batch: Batch) -> Totals:
        divisor = jnp.maximum(batch.share.sum(), 1)
        real = batch.padding_mask.sum(-1).ravel()
        of_balance = balance_divisor(real, divisor, self.balancing) if self.balancing else divisor
        return Totals(divisor, of_balance, jnp.maximum(prediction.count(batch, self.mtp_depth), 1))

    def __call__(
        self, model: Transformer, rows: Batch, keys: Array, totals: Totals
    ) -> tuple[Array, tuple[Sums, RouterSums | None]]:
        """These rows' part of the objective, times the step's divisor."""
        later = [prediction.later(rows, rows.inputs, steps) for steps in range(1, self.mtp_depth + 1)]
        hidden, ahead, (routers, largest) = model.outputs(
            rows.inputs, rows.positions, rows.segments, rows.padding_mask, keys, later
        )
        objective, sums = _scored(model, hidden, rows, self.z_weight)
        if ahead:
            sums["mtp"] = prediction.summed_loss(model, rows, ahead) / totals.mtp_divisor
            objective += self.mtp_weight * totals.divisor * sums["mtp"]
        if largest is not None:
            sums[LARGEST_LOGITS] = largest.max(1)
        if self.balancing and routers and model.spec.moe:
            if self.balancing.weight:
                together, real = routers, rows.padding_mask.sum(-1)
                if len(real) % self.balancing.rows:  # These are one data replica's rows, and a group has others' too.
                    together = jax.tree.map(lambda sums: all_entries("data", sums, 1), routers)
                    real = all_entries("data", real, 0)
                terms = balance_terms(together, real, model.spec.moe, self.balancing).sum()
                terms *= len(rows.padding_mask) / len(real)
                objective += self.balancing.weight * terms * (totals.divisor / totals.balance_divisor)
            if self.balancing.z_weight:
                objective += self.balancing.z_weight * routers.z.sum()
        return objective, (sums, routers)


def token_sums(
    model: Transformer, rows: Batch, z_weight: float, keys: Array | None = None
) -> tuple[Array, Sums, RouterSums | None]:
    hidden, routers = model(rows.inputs, rows.positions, rows.segments, rows.padding_mask, keys)
    return *_scored(model, hidden, rows, z_weight), routers


def _scored(model: Transformer, hidden: Array, rows: Batch, z_weight: float) -> tuple[Array, Sums]:
    weights = rows.loss_mask * rows.weight[:, None]
    sums = cross_entropy(
        hidden, model.output_matrix, rows.targets, weights, z_weight, model.spec.logits_cap, model.target
    )
    return sums.objective, {"cross_entropy": sums.cross_entropy, "z": sums.z, "tokens": rows.loss_mask.sum()}
