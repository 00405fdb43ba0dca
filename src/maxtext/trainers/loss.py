"""The objective of some rows, as sums. Nothing is divided until a step or an evaluation has all of its tokens."""

from jax import Array

from maxtext.data.batch import Batch
from maxtext.kernels.cross_entropy import cross_entropy
from maxtext.models.transformer import Transformer

Sums = dict[str, Array]


def loss_sums(model: Transformer, batch: Batch, z_weight: float) -> tuple[Array, Sums]:
    hidden = model(batch.inputs, batch.positions, batch.segments)
    sums = cross_entropy(
        hidden, model.output_matrix, batch.targets, batch.counted, z_weight, model.spec.logits_cap, model.target
    )
    return sums.objective, {"cross_entropy": sums.cross_entropy, "z": sums.z, "tokens": batch.counted.sum()}
