"""Manifold-constrained hyper-connections as a residual scheme: its weights and costs."""

from collections.abc import Callable, Mapping
from typing import Any

from maxtext.configs.schema import Model
from maxtext.layers.hyper_connections.keys import MhcSpec
from maxtext.layers.part import Buffer, Residual
from maxtext.layers.table import Init, Table, Weight, matrix_init

INITIAL_GAIN = 0.01  # The mappings start nearly equal for all tokens and streams.
SCRATCH_COPIES = 8  # Of the streams in float32. With these, the planner's peak agrees with the H100 compiler's.


class ManifoldHyperConnections(Residual):
    """Keeps several residual streams, side by side in one array [sequence, token, stream * emb].

    Around each sublayer, a token computes three mappings from its streams: how the sublayer reads them, how its output
    is written to them, and a doubly stochastic matrix that mixes them.
    """

    name = "mhc"

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        return config.mhc_expansion_rate > 1

    @property
    def mhc(self) -> MhcSpec:
        assert self.model.mhc
        return self.model.mhc

    def weights(self) -> Table:
        return self._mapping_weights(self.mhc.streams * (2 + self.mhc.streams), mappings=3)

    def model_weights(self) -> Table:
        return self._mapping_weights(self.mhc.streams, mappings=1)

    def start(self, weights: Any, x: Any, context: Any) -> Any:
        import jax.numpy as jnp

        return jnp.tile(x, self.mhc.streams)

    def forward(self, weights: Any, stream: Any, branch: Callable[[Any], Any], context: Any) -> Any:  # type: ignore[override]
        from maxtext.layers.hyper_connections.forward import connect

        return connect(self.mhc, self.model.norm_epsilon, weights, stream, branch, context)

    def finish(self, weights: Any, stream: Any, context: Any) -> Any:
        from maxtext.layers.hyper_connections.forward import collapse

        return collapse(self.mhc, self.model.norm_epsilon, weights, stream, context)

    def cache(self, length: int) -> Mapping[str, Buffer]:
        return {}

    def stream_width(self) -> int:
        return self.mhc.streams * self.model.emb_dim

    def flops(self, length: int) -> float:
        """Counts reading the streams, writing to them and mixing them."""
        return 6 * self.stream_width() * (2 + self.mhc.streams)

    def scratch_bytes(self) -> float:
        return SCRATCH_COPIES * 4 * self.stream_width()

    def _mapping_weights(self, outputs: int, mappings: int) -> Table:
        width = self.stream_width()
        return {
            "kernel": Weight(matrix_init(self.model, width), multiplies=True, embed=width, choice=outputs),
            "bias": Weight(Init(), choice=outputs),
            "gains": Weight(Init(mean=INITIAL_GAIN), choice=mappings),
        }
