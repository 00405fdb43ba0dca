"""The decoder: embedding, layers, final norm and output matrix."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxtext.kernels import cross_entropy
from maxtext.kernels.embedding import embedded
from maxtext.kernels.target import Target
from maxtext.layers.experts.router import RouterSums
from maxtext.layers.table import matrix_init
from maxtext.models.block import declare_part
from maxtext.models.context import context_of
from maxtext.models.norm import RMSNorm, norm_if
from maxtext.models.scan import Slots, through_layers
from maxtext.models.stages import through_stages
from maxtext.models.weights import Params, declare, stacked
from maxtext.specs.model import ModelSpec


class Transformer(nnx.Module):
    def __init__(self, spec: ModelSpec, target: Target) -> None:
        self.spec, self.target = spec, target
        table = {"vocab": spec.vocab_size, "embed": spec.emb_dim}
        self.embedding = declare(spec, matrix_init(spec, 1, truncated=False), **table)
        self.embedding_norm = norm_if(spec.embedding_norm, spec, spec.emb_dim)
        # Each part of a layer is stacked over the layers that have it.
        self.layers = nnx.Dict({name: stacked(declare_part(name, spec), len(by)) for name, by in spec.owners.items()})
        self.final_norm = RMSNorm(spec, spec.emb_dim)
        if not spec.tied:
            self.head = declare(spec, matrix_init(spec, spec.emb_dim, truncated=True), **table)

    def __call__(
        self,
        tokens: Array,
        positions: Array | None = None,
        segments: Array | None = None,
        real: Array | None = None,
        keys: Array | None = None,
    ) -> tuple[Array, RouterSums | None]:
        """Tokens [row, token] to hidden states [row, token, emb], and the sums of all routers, stacked by layer.

        `Context` explains the other arguments.
        """
        spec, tuning = self.spec, self.target.tuning
        context = context_of(spec, self.target, tokens, positions, segments, real, keys)
        x = embedded(self.embedding[...], tokens, self.target.rules)
        x = self.target.rules.rows((x * spec.scales.embedding).astype(spec.dtype))
        count = tuning.pipeline.first_layer if tuning.pipeline else len(spec.layers)
        x, sums = through_layers(dict(self.layers), self._slots(count), self.embedding_norm(x), context)
        if tuning.pipeline:
            x, later = through_stages(spec, tuning.pipeline, dict(self.layers), x, context)
            sums = jax.tree.map(lambda *both: jnp.concatenate(both), sums, later) if sums else later
        return self.final_norm(x.astype(spec.head_dtype)) * spec.scales.logits, sums

    @property
    def output_matrix(self) -> Array:
        """[vocab, emb]"""
        return (self.embedding if self.spec.tied else self.head)[...]

    def logits(self, hidden: Array) -> Array:
        return cross_entropy.logits(hidden, self.output_matrix.astype(hidden.dtype), self.spec.logits_cap)

    def _slots(self, count: int) -> Slots:
        """For the first layers."""
        numbers, owners = np.arange(count), self.spec.owners
        rows = {name: np.searchsorted(owners[name], numbers) for name in owners if owners[name][0] < count}
        return Slots([{number: self.spec.layers[number]} for number in range(count)], numbers, rows)


def unstack_layers(params: Params) -> Params:
    """Each stacked weight as a tuple of layers, which unrolled layers also accept.

    A step that differentiates this form takes the layers apart once, and not in each of its passes.
    """
    return {name: tuple(jnp.unstack(value)) if name.startswith("layers.") else value for name, value in params.items()}


def stack_layers(params: Params) -> Params:
    return {name: jnp.stack(value) if isinstance(value, tuple) else value for name, value in params.items()}
