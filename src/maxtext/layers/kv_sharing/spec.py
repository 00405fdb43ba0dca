"""The attention layers that pass their keys and values on, those that reuse them, and the latter's wider MLP."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from maxtext.configs.schema import Model
from maxtext.layers.attention.spec import Attention
from maxtext.layers.mlp.spec import Mlp, mlp_weights
from maxtext.layers.part import Buffer
from maxtext.layers.table import Table
from maxtext.specs.model import Sublayer


class KvSource(Attention):
    """The last global or sliding-window layer with keys of its own. They are shared before RoPE."""

    name, switches_settings = "attention", False

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        reusing = range(config.first_reusing_layer, config.num_decoder_layers)
        return any(config.kv_source(later) == number for later in reusing)

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        return Attention.placed(config, number, sublayer)

    @property
    def shared_names(self) -> tuple[str, str]:
        kind = "local" if self.settings.window else "global"
        return f"{kind}_keys", f"{kind}_values"

    def shares(self) -> Mapping[str, Buffer]:
        return dict.fromkeys(self.shared_names, Buffer(self.sized.kv_heads, self.sized.head_dim))

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        heads = self.project(weights, x, context)
        shared = dict(zip(self.shared_names, (heads.key, heads.value), strict=True))
        return self.attend(weights, heads, context)._replace(shared=shared)


class KvReuse(KvSource):
    """An attention layer that projects only queries."""

    name = "attention"

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        return number >= config.first_reusing_layer

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        sublayer = super().placed(config, number, sublayer)
        return replace(sublayer, stack=f"reusing_{sublayer.stack}")

    def weights(self) -> Table:
        return {name: entry for name, entry in super().weights().items() if not name.startswith(("key", "value"))}

    def widths(self) -> dict[str, float]:
        return super().widths() | {"key_proj": 0, "value_proj": 0}

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        from maxtext.layers.kv_sharing.forward import with_shared_heads

        key, value = (context.shared[name] for name in self.shared_names)
        return self.attend(weights, with_shared_heads(self.sized, weights, x, key, value, context), context)


class WideMlp(Mlp):
    """The MLP of twice the width, which a layer can have in place of its projections of keys and values."""

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        return config.use_double_wide_mlp and number >= config.first_reusing_layer

    def weights(self) -> Table:
        return mlp_weights(self.model, 2 * self.model.mlp_dim)
