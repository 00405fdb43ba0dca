"""The decoder: embedding, layers, final norm and output matrix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxtext import registry
from maxtext.kernels import cross_entropy
from maxtext.kernels.target import Target
from maxtext.layers.attention.branches import Branches
from maxtext.layers.embedding.spec import LATER_TOKENS, Embedding, Head, MtpInput
from maxtext.layers.part import Residual
from maxtext.layers.stacks import all_parts, outer_table, residual_of, shared_buffers, stacks
from maxtext.models.adapters import add_adapters
from maxtext.models.aux import Aux
from maxtext.models.block import Carry
from maxtext.models.context import Context, context_of
from maxtext.models.declared import Declared, check_shape
from maxtext.models.scan import LayerRange, LayerScan, nth
from maxtext.models.stages import outside, partition, stack_part, through_stages
from maxtext.models.weights import Params, declared, stacked
from maxtext.specs.model import MTP, ModelSpec


class Outputs(NamedTuple):
    hidden: Array  # [sequence, token, emb]: what the output matrix multiplies.
    mtp_hidden: list[Array]  # The same from each layer for multi-token prediction.
    aux: Aux


class Transformer(Declared):
    def __init__(self, spec: ModelSpec, target: Target) -> None:
        super().__init__(spec, outer_table(spec))
        self.spec, self.target = spec, target
        # Each part's weights are stacked over the layers that have it.
        self.layers = nnx.Dict(
            {name: stacked(Declared(spec, part.table), len(spec.owners[name])) for name, part in stacks(spec).items()}
        )
        add_adapters(self, spec)

    def __call__(
        self,
        tokens: Array,
        positions: Array | None = None,
        segments: Array | None = None,
        real: Array | None = None,
        keys: Array | None = None,
        later_tokens: Sequence[Array] = (),
        branches: Branches | None = None,
    ) -> Outputs:
        """Computes the hidden states of tokens [sequence, token]. `Context` explains the next four arguments.

        The layers for multi-token prediction run only if `later_tokens` has an array for each of them to read.
        """
        spec, plan = self.spec, self.target.tuning.pipeline
        weights: dict[str, Any] = dict(self.layers)
        if plan:
            names = [name for name in weights if outside(spec, plan, name)]
            weights = {name: stack_part(spec, plan, self.target.rules, name, weights[name], False) for name in names}
        scan = LayerScan(spec, weights)
        context = replace(context_of(spec, self.target, tokens, positions, segments, real, keys), branches=branches)

        carry = self.start(context)
        carry = scan.through(self._range(0, plan.first_layer if plan else len(spec.layers)), carry, context)
        if plan:
            carry, aux = through_stages(spec, plan, dict(self.layers), carry, context)
            scan.reports.append(aux)
        x = self._finish_stream(carry, context)
        normed = Head(spec).forward(self, x, context)

        mtp_hidden = []
        x = normed.astype(x.dtype) if spec.mtp_after_norm else x
        for depth, later in enumerate(later_tokens):
            own, number = nth(weights[MTP], depth), len(spec.layers) + depth
            embedded = Embedding(spec).forward(self, later, context)
            x = MtpInput(spec).forward(own, x, replace(context, shared={LATER_TOKENS: embedded}))
            carry = carry._replace(stream=self._start_stream(x, context))
            carry = scan.through(self._range(number, number + 1), carry, context)
            x = self._finish_stream(carry, context)
            mtp_hidden.append(own.final_norm(x.astype(spec.head_dtype)) * spec.scales.logits)
        return Outputs(normed * spec.scales.logits, mtp_hidden, scan.aux())

    def start(self, context: Context) -> Carry:
        """Embeds the context's tokens, and returns the first layer's input."""
        spec, rules = self.spec, self.target.rules
        x = Embedding(spec).forward(self, context.tokens, context)
        shared = {
            name: rules.place_stream(jnp.zeros((*x.shape[:2], *buffer.shape), buffer.dtype or spec.dtype))
            for name, buffer in shared_buffers(spec).items()
        }
        for part in {type(part): part for part, _ in all_parts(spec)}.values():
            weights = getattr(self, "residual" if isinstance(part, Residual) else part.name, None)
            with registry.plugin_errors():
                shared |= part.initial_shared(weights, x, context)
        return Carry(self._start_stream(x, context), shared)

    def finish(self, carry: Carry, context: Context) -> Array:
        """Returns the hidden states from the last layer's output."""
        return Head(self.spec).forward(self, self._finish_stream(carry, context), context) * self.spec.scales.logits

    @property
    def output_matrix(self) -> Array:
        """The head's matrix, or the embedding that is tied to it, as [vocab, emb]."""
        return (self.embedding if self.spec.tied else self.head)[...]

    def logits(self, hidden: Array) -> Array:
        return cross_entropy.logits(hidden, self.output_matrix.astype(hidden.dtype), self.spec.logits_cap)

    def _start_stream(self, x: Array, context: Context) -> Any:
        scheme = residual_of(self.spec)
        with registry.plugin_errors():
            stream = scheme.start(getattr(self, "residual", None), x, context)
        if stream is x:
            return x
        if any(getattr(each, "shape", ())[:2] != x.shape[:2] for each in jax.tree.leaves(stream)):
            raise registry.fault(scheme.start, "every array of the stream must lead with [sequence, token]")
        return jax.tree.map(self.target.rules.place_stream, stream)

    def _finish_stream(self, carry: Carry, context: Context) -> Array:
        scheme = residual_of(self.spec)
        with registry.plugin_errors():
            x = scheme.finish(getattr(self, "residual", None), carry.stream, context)
        check_shape(scheme.finish, x, (*context.tokens.shape, self.spec.emb_dim))
        return x.astype(self.spec.dtype)

    def _range(self, start: int, stop: int) -> LayerRange:
        numbers = np.arange(start, stop)
        held = {name: outside(self.spec, self.target.tuning.pipeline, name) for name in self.spec.owners}
        indices = {name: np.searchsorted(owners, numbers) for name, owners in held.items()}
        layers = [{number: self.spec.every_layer[number]} for number in range(start, stop)]
        return LayerRange(layers, numbers, indices, start)


def partitioned_params(model: Transformer, params: Params) -> Params:
    """Returns each stacked weight as a pipeline's stages hold it, so that the weights move only once a step."""
    plan, rules, moved = model.target.tuning.pipeline, model.target.rules, dict(params)
    assert plan
    for name, weight in declared(model).items():
        if name.startswith("layers.") and name in params:
            moved[name] = partition(model.spec, plan, rules, name.split(".")[1], params[name], weight.logical_axes)
    return moved


def unstack_layers(params: Params) -> Params:
    """Returns each stacked weight as a tuple of layers, which unrolled layers also accept.

    A step that differentiates this form takes the layers apart once, and not in each of its micro-batches.
    """
    return {name: tuple(jnp.unstack(value)) if name.startswith("layers.") else value for name, value in params.items()}


def stack_layers(params: Params) -> Params:
    return {name: jnp.stack(value) if isinstance(value, tuple) else value for name, value in params.items()}
