"""The decoder: embedding, layers, final norm and output matrix."""

from functools import partial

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
from maxtext.models.rope import rotation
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

        tuning = self.target.tuning

        def apply(layer: LayerSpec, index: int | None, blocks: Block, x: Array) -> Array:
            block, x = blocks if index is None else _nth(blocks, index), checkpoint_name(x, "decoder_layer_input")
            return block(x, rotations[layer.rope], segments, layer.window, self.target)

        def period(x: Array, blocks: Block) -> tuple[Array, None]:
            for index, layer in enumerate(spec.layers[: spec.period]):
                # The layer is picked inside the recomputed part, or a copy of its weights would be kept.
                x = rematerialised(partial(apply, layer, index), tuning.kept, spec.period == 1)(blocks, x)
            return x, None

        if tuning.scan_layers:
            groups = jax.tree.map(lambda weight: weight.reshape(-1, spec.period, *weight.shape[1:]), self.layers)
            x, _ = jax.lax.scan(period, x, groups)
        else:
            for index, layer in enumerate(spec.layers):
                x = rematerialised(partial(apply, layer, None), tuning.kept, False)(_nth(self.layers, index), x)
        return self.final_norm(x.astype(spec.head_dtype)) * spec.scales.logits

    @property
    def output_matrix(self) -> Array:
        """[vocab, emb]"""
        return (self.embedding if self.spec.tied else self.head)[...]

    def logits(self, hidden: Array) -> Array:
        return cross_entropy.logits(hidden, self.output_matrix.astype(hidden.dtype), self.spec.logits_cap)


def unstack_layers(params: Params) -> Params:
    """Each stacked weight as a tuple of layers, which unrolled layers also accept.

    The gradient of an index into a stack is as large as the stack, so a step differentiates this form instead.
    """
    return {name: tuple(jnp.unstack(value)) if name.startswith("layers.") else value for name, value in params.items()}


def stack_layers(params: Params) -> Params:
    return {name: jnp.stack(value) if isinstance(value, tuple) else value for name, value in params.items()}


def _nth(blocks: Block, index: int) -> Block:
    return jax.tree.map(lambda weight: weight[index], blocks, is_leaf=lambda node: isinstance(node, tuple))
