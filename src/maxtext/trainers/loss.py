"""The objective of some rows, as sums. Nothing is divided until a step or an evaluation has all of its tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from maxtext.data.batch import Batch
from maxtext.kernels.cross_entropy import cross_entropy
from maxtext.layers.experts.router import RouterSums
from maxtext.models.transformer import Transformer
from maxtext.specs.balancing import Balancing
from maxtext.trainers.balancing import balance_divisor, balance_terms

Sums = dict[str, Array]


class Totals(NamedTuple):
    """Of a whole step. They follow from its batch, so each pass knows its share of the objective."""

    divisor: Array  # Of the cross-entropy.
    balance_divisor: Array


@dataclass(frozen=True)
class Loss:
    z_weight: float
    balancing: Balancing | None

    def totals(self, batch: Batch) -> Totals:
        divisor = jnp.maximum(batch.share.sum(), 1)
        real = batch.real.sum(-1).ravel()
        return Totals(divisor, balance_divisor(real, divisor, self.balancing) if self.balancing else divisor)

    def __call__(
        self, model: Transformer, rows: Batch, keys: Array, totals: Totals
    ) -> tuple[Array, tuple[Sums, RouterSums | None]]:
        """These rows' part of the objective, times the step's divisor."""
        objective, sums, routers = token_sums(model, rows, self.z_weight, keys)
        if self.balancing and routers and model.spec.moe:
            if self.balancing.weight:
                terms = balance_terms(routers, rows.real.sum(-1), model.spec.moe, self.balancing).sum()
                objective += self.balancing.weight * terms * (totals.divisor / totals.balance_divisor)
            if self.balancing.z_weight:
                objective += self.balancing.z_weight * routers.z.sum()
        return objective, (sums, routers)


def token_sums(
    model: Transformer, rows: Batch, z_weight: float, keys: Array | None = None
) -> tuple[Array, Sums, RouterSums | None]:
    hidden, routers = model(rows.inputs, rows.positions, rows.segments, rows.real, keys)
    weights = rows.counted * rows.weight[:, None]
    sums = cross_entropy(
        hidden, model.output_matrix, rows.targets, weights, z_weight, model.spec.logits_cap, model.target
    )
    return sums.objective, {"cross_entropy": sums.cross_entropy, "z": sums.z, "tokens": rows.counted.sum()}, routers
