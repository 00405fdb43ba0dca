"""The gated residual as a residual scheme: its weights and its costs."""

from collections.abc import Callable, Mapping
from typing import Any

from maxtext.configs.schema import Model
from maxtext.layers.gated_residual.keys import GatedResidualSpec
from maxtext.layers.part import Buffer, Residual
from maxtext.layers.table import Norm, Projection, Table

FLOAT32_COPIES = 3  # Of the streams, in a sublayer's backward pass.


class GatedResidual(Residual):
    """Keeps several streams side by side, as [sequence, token, stream * emb].

    A sublayer reads the mean of the normalized streams, each element behind a gate. Its output is added to every
    stream, behind one gate for each.
    """

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        return config.hc_count > 1

    @property
    def sizes(self) -> GatedResidualSpec:
        assert self.model.gated_residual
        return self.model.gated_residual

    def model_weights(self) -> Table:
        width, rank = self.stream_width(), self.sizes.rank
        return {
            "norm": Norm(width),
            "read_down": Projection("mlpwi_1", embed=width, rank=rank),
            "read_up": Projection("mlpwo", rank=rank, embed=width),
        }

    def weights(self) -> Table:
        write = Projection("mlpwi_1", embed=self.stream_width(), choice=self.sizes.streams)
        return {**self.model_weights(), "write": write}

    def start(self, weights: Any, x: Any, context: Any) -> Any:
        import jax.numpy as jnp

        return jnp.tile(x, self.sizes.streams)

    def forward(self, weights: Any, stream: Any, branch: Callable[[Any], Any], context: Any) -> Any:  # type: ignore[override]
        from maxtext.layers.gated_residual import forward

        return forward.around(branch, weights, stream, self.sizes.streams, context)

    def finish(self, weights: Any, stream: Any, context: Any) -> Any:
        from maxtext.layers.gated_residual import forward

        return forward.finish(weights, stream, self.sizes.streams, context)

    def neutral_weights(self) -> Mapping[str, float]:
        return {}

    def cache(self, length: int) -> Mapping[str, Buffer]:
        return {}

    def stream_width(self) -> int:
        return self.sizes.streams * self.model.emb_dim

    def scratch_bytes(self) -> float:
        return FLOAT32_COPIES * 4 * self.stream_width()
