"""The decoder: embedding, layers, final norm and output matrix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxtext.kernels import cross_entropy
from maxtext.kernels.embedding import embedded
from maxtext.kernels.target import Target
from maxtext.layers.moe.router import RouterSums
from maxtext.layers.table import matrix_init
from maxtext.models.block import Reports, declare_part
from maxtext.models.context import context_of
from maxtext.models.norm import RMSNorm, norm_if
from maxtext.models.prefixes import Branches
from maxtext.models.scan import Slots, Walk, nth
from maxtext.models.stages import deal, outside, reporting_stages, side
from maxtext.models.weights import Params, declare, declared, stacked
from maxtext.specs.model import MTP, ModelSpec


class Outputs(NamedTuple):
    hidden: Array
    ahead: list[Array]  # The same from each layer for multi-token prediction.
    reports: Reports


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
        hidden, _, reports = self.outputs(tokens, positions, segments, real, keys)
        return hidden, reports.routers

    def outputs(
        self,
        tokens: Array,
        positions: Array | None,
        segments: Array | None,
        real: Array | None,
        keys: Array | None,
        later_tokens: Sequence[Array] = (),
        prefixes: Branches | None = None,
    ) -> Outputs:
        """The layers for multi-token prediction run only if they get `later_tokens`: an array for each to read."""
        spec, plan, stacks = self.spec, self.target.tuning.pipeline, dict(self.layers)
        if plan:
            left = [name for name in stacks if outside(spec, plan, name)]
            stacks = {name: side(spec, plan, self.target.rules, name, stacks[name], inside=False) for name in left}
        walk = Walk(stacks)
        context = replace(context_of(spec, self.target, tokens, positions, segments, real, keys), prefixes=prefixes)
        x = walk.through(self._slots(0, plan.first_layer if plan else len(spec.layers)), self.embedded(tokens), context)
        if plan:
            x, reports = reporting_stages(spec, plan, dict(self.layers), x, context)
            walk.reports.append(reports)
        normed = self.normed(x)
        x, ahead = normed.astype(x.dtype) if spec.mtp_after_norm else x, []
        for depth, later in enumerate(later_tokens):
            own, number = nth(stacks[MTP], depth), len(spec.layers) + depth
            x = own(x, replace(context, ahead=self.embedded(later)))
            x = walk.through(self._slots(number, number + 1), x, context)
            ahead.append(own.final_norm(x.astype(spec.head_dtype)) * spec.scales.logits)
        return Outputs(normed * spec.scales.logits, ahead, walk.by_layer())

    @property
    def output_matrix(self) -> Array:
        """[vocab, emb]"""
        return (self.embedding if self.spec.tied else self.head)[...]

    def logits(self, hidden: Array) -> Array:
        return cross_entropy.logits(hidden, self.output_matrix.astype(hidden.dtype), self.spec.logits_cap)

    def embedded(self, tokens: Array) -> Array:
        x = embedded(self.embedding[...], tokens, self.target.rules)
        return self.embedding_norm(self.target.rules.rows((x * self.spec.scales.embedding).astype(self.spec.dtype)))

    def normed(self, x: Array) -> Array:
        return self.final_norm(x.astype(self.spec.head_dtype))

    def _slots(self, start: int, stop: int) -> Slots:
        numbers = np.arange(start, stop)
        held = {name: outside(self.spec, self.target.tuning.pipeline, name) for name in self.spec.owners}
        used = {name: by for name, by in held.items() if name != MTP and np.isin(numbers, by).any()}
        rows = {name: np.searchsorted(owners, numbers) for name, owners in used.items()}
        return Slots([{number: self.spec.every_layer[number]} for number in range(start, stop)], numbers, rows)


def dealt_params(model: Transformer, params: Params) -> Params:
    """Each stacked weight as a pipeline's stages hold it, which the model also accepts. They then move once a step."""
    plan, rules, dealt = model.target.tuning.pipeline, model.target.rules, dict(params)
    assert plan
    for name, weight in declared(model).items():
        if name.startswith("layers."):
            dealt[name] = deal(model.spec, plan, rules, name.split(".")[1], params[name], weight.logical_axes)
    return dealt


def unstack_layers(params: Params) -> Params:
    """Each stacked weight as a tuple of layers, which unrolled layers also accept.

    A step that differentiates this form takes the layers apart once, and not in each of its passes.
    """
    return {name: tuple(jnp.unstack(value)) if name.startswith("layers.") else value for name, value in params.items()}


def stack_layers(params: Params) -> Params:
    return {name: jnp.stack(value) if isinstance(value, tuple) else value for name, value in params.items()}
