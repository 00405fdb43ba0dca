"""The plain residual connection, the norms around a sublayer, and the factor on a layer's output."""

from collections.abc import Callable, Mapping
from typing import Any

from maxtext.configs.schema import Model
from maxtext.layers.part import Buffer, Part, Residual
from maxtext.layers.table import Init, Table, Weight


class PlainResidual(Residual):
    """Adds each sublayer's output to one stream."""

    def forward(self, weights: Any, stream: Any, branch: Callable[[Any], Any], context: Any) -> Any:  # type: ignore[override]
        return stream + branch(stream)

    def neutral_weights(self) -> Mapping[str, float]:
        return {}

    def cache(self, length: int) -> Mapping[str, Buffer]:
        return {}


class LayerNorm(Part):
    """The RMS norm before or after a sublayer's part. Its stack is named after that place."""

    def weights(self) -> Table:
        return {"scale": Weight(Init(mean=1 - self.model.scales.gain_offset), norm=self.model.emb_dim)}

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        from maxtext.models.norm import rms_norm

        return rms_norm(x, weights.scale[...], self.model.scales.gain_offset, self.model.norm_epsilon)

    def cache(self, length: int) -> Mapping[str, Buffer]:
        return {}


class LayerScalar(Part):
    """A factor on a layer's whole output. It is loaded and saved, and never trained."""

    position, is_branch = 9, False

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        return config.use_layer_scalar

    def weights(self) -> Table:
        return {"factor": Weight(Init(mean=1), trained=False, one=1)}

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        import jax

        factor = jax.lax.stop_gradient(weights.factor[...])
        return jax.tree.map(lambda stream: (stream * factor).astype(stream.dtype), x)

    def neutral_weights(self) -> Mapping[str, float]:
        return {"factor": 1.0}

    def cache(self, length: int) -> Mapping[str, Buffer]:
        return {}
