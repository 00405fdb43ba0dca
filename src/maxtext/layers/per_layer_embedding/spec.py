"""Per-layer embeddings as a sublayer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from maxtext.configs.schema import Model
from maxtext.layers.part import Buffer, Part
from maxtext.layers.table import Norm, Projection, Table, Weight, matrix_init
from maxtext.specs.model import Sublayer

INPUTS = "per_layer_inputs"


@dataclass(frozen=True)
class PerLayerSpec:
    dim: int
    vocab_size: int


class PerLayerEmbedding(Part):
    """Multiplies a narrow projection of the residual stream by the token's embedding for this layer."""

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        return config.hidden_size_per_layer_input > 0

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        vocab_size = config.vocab_size_per_layer_input or config.vocab_size
        return replace(sublayer, settings=PerLayerSpec(config.hidden_size_per_layer_input, vocab_size))

    def model_weights(self) -> Table:
        model, dim = self.model, self.settings.dim
        init, width = matrix_init(model, dim, truncated=False), len(model.layers) * dim
        return {
            "table": Weight(init, vocab=self.settings.vocab_size, embed=width),
            "projection": Projection("mlpwi_1", embed=model.emb_dim, mlp=width),
            "norm": Norm(dim),
        }

    def weights(self) -> Table:
        width, dim = self.model.emb_dim, self.settings.dim
        return {
            "gate": Projection("mlpwi_0", embed=width, head=dim),
            "out": Projection("mlpwo", head=dim, embed=width),
            "out_norm": Norm(width),
        }

    def shares(self) -> Mapping[str, Buffer]:
        return {INPUTS: Buffer(len(self.model.layers), self.settings.dim)}

    def initial_shared(self, weights: Any, embedded: Any, context: Any) -> Mapping[str, Any]:
        """Averages each layer's looked-up vector with a normed projection of the token's main embedding."""
        from maxtext.layers import ops

        dim = self.settings.dim
        shape = (*embedded.shape[:2], len(self.model.layers), dim)
        looked_up = ops.embed(weights.table[...], context.tokens, context, dim**0.5, embedded.dtype)
        projected = context.target.rules.place_stream(weights.projection(embedded, context))
        projected = weights.norm(projected.reshape(shape) * self.model.emb_dim**-0.5)
        return {INPUTS: (projected + looked_up.reshape(shape)) * 0.5**0.5}

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        import jax

        from maxtext.layers.mlp.forward import activation

        own = jax.lax.dynamic_index_in_dim(context.shared[INPUTS], context.number, axis=2, keepdims=False)
        gate = activation(self.model.activations[0], self.model.mlp_options, weights.gate(x, context))
        return weights.out_norm(weights.out(gate * own, context))

    def cache(self, length: int) -> Mapping[str, Buffer]:
        return {}
