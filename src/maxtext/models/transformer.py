"""The decoder: embedding, layers, final norm and output matrix."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxtext.kernels import cross_entropy
from maxtext.kernels.embedding import embedded
from maxtext.kernels.target import Target
from maxtext.models.block import Parts, declare_part, run_layer
from maxtext.models.context import Context, context_of
from maxtext.models.norm import RMSNorm, norm_if
from maxtext.models.remat import rematerialised
from maxtext.models.router import RouterSums
from maxtext.models.stages import nth, through_stages
from maxtext.models.weights import Params, declare, matrix_init, stacked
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
        x, sums = (self._scanned if tuning.scan_layers else self._unrolled)(self.embedding_norm(x), context, count)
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

    def _unrolled(self, x: Array, context: Context, count: int) -> tuple[Array, RouterSums | None]:
        routed = []
        for number, layer in enumerate(self.spec.layers[:count]):
            x, sums = self._run({number: layer}, {}, x, number, context)
            routed += [sums] if sums else []
        return x, jax.tree.map(lambda *sums: jnp.stack(sums), *routed) if routed else None

    def _scanned(self, x: Array, context: Context, count: int) -> tuple[Array, RouterSums | None]:
        """The dense layers that lead a mixture of experts are one scan, and the rest another."""
        owners, sums = self.spec.owners, None
        runs = (tuple(number for number in owners.get(name, ()) if number < count) for name in ("mlp", "moe"))
        for numbers in filter(None, runs):
            layers = {number: self.spec.layers[number] for number in numbers}
            own = {name: self.layers[name] for name in owners if owners[name] == numbers}

            def body(x: Array, item: tuple[Parts, Array], layers: Any = layers) -> tuple[Array, RouterSums | None]:
                return self._run(layers, item[0], x, item[1], context)

            x, sums = jax.lax.scan(body, x, (own, jnp.array(numbers)))
        return x, sums

    def _run(self, layers: Any, given: Parts, x: Array, number: Any, context: Context) -> tuple[Array, Any]:
        """Layer `number`, which is one of `layers`. The parts that are not `given` are picked from their stacks."""
        tuning = self.target.tuning

        def apply(x: Array) -> tuple[Array, RouterSums | None]:
            # Picking is inside the recomputed part, or a scan would keep a copy of each layer's weights.
            picked = {
                name: nth(self.layers[name], sum(owner < number for owner in owners[:-1]))
                for name, owners in self.spec.owners.items()
                if name not in given and set(owners) & set(layers)
            }
            return run_layer(given | picked, x, replace(context, layers=layers, number=number))

        return rematerialised(apply, tuning.kept, in_loop=len(layers) > 1)(x)


def unstack_layers(params: Params) -> Params:
    """Each stacked weight as a tuple of layers, which unrolled layers also accept.

    The gradient of an index into a stack is as large as the stack, so a step differentiates this form instead.
    """
    return {name: tuple(jnp.unstack(value)) if name.startswith("layers.") else value for name, value in params.items()}


def stack_layers(params: Params) -> Params:
    return {name: jnp.stack(value) if isinstance(value, tuple) else value for name, value in params.items()}
