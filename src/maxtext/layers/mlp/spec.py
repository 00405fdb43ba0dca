"""The MLP's weights. It is gated if it has two activations."""

from collections.abc import Mapping
from typing import Any

from maxtext.configs.schema import Speed
from maxtext.layers.part import Buffer, FeedForward, Splits
from maxtext.layers.table import Projection, Table
from maxtext.specs.layout import TENSOR
from maxtext.specs.model import ModelSpec

MAXTEXT_NAMES = {"gate": "wi_0", "up": "wi_1", "down": "wo"}


def mlp_weights(model: ModelSpec, hidden: int) -> Table:
    width, gated, bias = model.emb_dim, len(model.activations) == 2, model.mlp_options.bias
    return {
        **({"gate": Projection("mlpwi_0", bias=bias, embed=width, mlp=hidden)} if gated else {}),
        "up": Projection("mlpwi_1", bias=bias, embed=width, mlp=hidden),
        "down": Projection("mlpwo", bias=bias, mlp=hidden, embed=width),
    }


class Mlp(FeedForward):
    """The dense feed-forward block."""

    def weights(self) -> Table:
        return mlp_weights(self.model, self.model.mlp_dim)

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        from maxtext.layers.mlp.forward import mlp

        return mlp(self.model, weights, x, context)

    def cache(self, length: int) -> Mapping[str, Buffer] | None:
        return {}

    def named_splits(self, config: Speed) -> Splits:
        return {TENSOR: {"base_mlp_dim": self.model.mlp_dim}}

    def maxtext_path(self, weight: str) -> str:
        names = MAXTEXT_NAMES if "gate" in self.table else MAXTEXT_NAMES | {"up": "wi"}
        projection, _, array = weight.partition(".")
        if projection not in names or not array:  # A subclass has added this weight.
            return super().maxtext_path(weight)
        return f"mlp/{names[projection]}/{array}"
