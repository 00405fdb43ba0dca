"""The decoder: embedding, layers, final norm and output matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtext.kernels import cross_entropy
from maxtext.kernels.target import Target
from maxtext.models.block import Block
from maxtext.models.norm import RMSNorm
from maxtext.models.remat import rematerialised
from maxtext.models.rope import Rotation, rotation
from maxtext.models.weights import Params, declare, matrix_init, stacked
from maxtext.specs.model import LayerSpec, ModelSpec


class Transformer(nnx.Module):
    def __init__(self, spec: ModelSpec, target: Target) -> None:
        self.spec, self.target = spec, target
        table = {"vocab": spec.vocab_size, "embed": spec.emb_dim}
        self.embedding = declare(spec, matrix_init(spec, 1, truncated=False), **table)
        self.layers = stacked(Block(spec), len(spec.layers))
        self.final_norm = RMSNorm(spec, spec.emb_dim)
        if not spec.tied:
            self.head = declare(spec, matrix_init(spec, spec.emb_dim, truncated=True), **table)

    def __call__(self, tokens: Array, positions: Array | None = None, segments: Array | None = None) -> Array:
        """Tokens [row, token] to the hidden states [row, token, emb] that `output_matrix` turns into logits."""
        spec = self.spec
        if positions is None:
            positions = jnp.arange(tokens.shape[1])[None]
        rotations = {layer.rope: rotation(layer.rope, spec.head_dim, positions) for layer in dict.fromkeys(spec.layers)}
        x = self.target.rules.rows((self.embedding[...][tokens] * spec.scales.embedding).astype(spec.dtype))

        def run(x: Array, blocks: Block, layers: tuple[LayerSpec, ...]) -> Array:
            for index, layer in enumerate(layers):
                x = self._layer(layer)(_nth(blocks, index), x, rotations[layer.rope], segments)
            return x

        if self.target.tuning.scan_layers:
            period = spec.layers[: spec.period]
            groups = jax.tree.map(lambda weight: weight.reshape(-1, len(period), *weight.shape[1:]), self.layers)
            x, _ = jax.lax.scan(lambda x, group: (run(x, _as_tuples(group), period), None), x, groups)
        else:
            x = run(x, self.layers, spec.layers)
        return self.final_norm(x.astype(spec.head_dtype)) * spec.scales.logits

    @property
    def output_matrix(self) -> Array:
        """[vocab, emb]"""
        return (self.embedding if self.spec.tied else self.head)[...]

    def logits(self, hidden: Array) -> Array:
        return cross_entropy.logits(hidden, self.output_matrix.astype(hidden.dtype), self.spec.logits_cap)

    def _layer(self, layer: LayerSpec) -> Any:
        def apply(block: Block, x: Array, rotate: Rotation, segments: Array | None) -> Array:
            return block(checkpoint_name(x, "decoder_layer_input"), rotate, segments, layer.window, self.target)

        tuning = self.target.tuning
        return rematerialised(apply, tuning.kept, alone_in_loop=tuning.scan_layers and self.spec.period == 1)


def unstack_layers(params: Params) -> Params:
    """Each stacked weight as a tuple of layers, which unrolled layers also accept.

    The gradient of an index into a stack is as large as the stack, so a step differentiates this form instead.
    """
    return {name: tuple(jnp.unstack(value)) if name.startswith("layers.") else value for name, value in params.items()}


def stack_layers(params: Params) -> Params:
    return {name: jnp.stack(value) if isinstance(value, tuple) else value for name, value in params.items()}


def _as_tuples(blocks: Block) -> Block:
    return jax.tree.map(lambda weight: tuple(jnp.unstack(weight)), blocks)


def _nth(blocks: Block, index: int) -> Block:
    return jax.tree.map(lambda weight: weight[index], blocks, is_leaf=lambda node: isinstance(node, tuple))
