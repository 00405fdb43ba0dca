"""The weights and costs of KDA and Gated DeltaNet."""

from maxtext.configs.schema import Speed
from maxtext.layers.delta_rule.keys import DeltaSpec
from maxtext.layers.part import Mixer, Splits
from maxtext.layers.table import Entry, Init, Norm, Projection, Table, Weight, matrix_init
from maxtext.specs.layout import TENSOR, TOKENS
from maxtext.specs.model import ModelSpec

DELTA_COPIES = 35  # Of a layer's keys and values, in float32, in its backward pass. From the H100 compiler.
SCALAR_DELTA_COPIES = 20
USUAL_CHUNK = 64


def delta_weights(model: ModelSpec, delta: DeltaSpec) -> Table:
    width, keys, values = model.emb_dim, (delta.key_heads or delta.heads) * delta.key_dim, delta.heads * delta.value_dim

    def convolution(channels: int) -> Weight:
        init = matrix_init(model, delta.taps, truncated=False)
        return Weight(init, multiplies=True, channel=channels, one=1, tap=delta.taps)

    return {
        "query": Projection("query_proj", embed=width, heads=keys),
        "key": Projection("key_proj", embed=width, heads=keys),
        "value": Projection("value_proj", embed=width, heads=values),
        "out": Projection("out_proj", heads=values, embed=width),
        "query_conv": convolution(keys),
        "key_conv": convolution(keys),
        "value_conv": convolution(values),
        "beta": Projection("key_proj", embed=width, head=delta.heads),
        **(_scalar_gates if delta.scalar_decay else _channel_gates)(width, delta),
    }


def _channel_gates(width: int, delta: DeltaSpec) -> dict[str, Entry]:
    rank, keys, values = delta.value_dim, delta.heads * delta.key_dim, delta.heads * delta.value_dim
    return {
        "decay_in": Projection("key_proj", embed=width, rank=rank),
        "decay_out": Projection("key_proj", rank=rank, heads=keys),
        "decay_bias": Weight(Init(), channel=keys),
        "log_rate": Weight(Init(log_of_uniform=(1, 16)), head=delta.heads),
        "gate_in": Projection("query_proj", embed=width, rank=rank),
        "gate_out": Projection("query_proj", rank=rank, heads=values),
        **({"gate_bias": Weight(Init(), channel=values)} if delta.gate_bias else {}),
        "out_norm": Norm(delta.value_dim, epsilon=delta.norm_epsilon),
    }


def _scalar_gates(width: int, delta: DeltaSpec) -> dict[str, Entry]:
    steps = Init(softplus_between=delta.initial_steps) if delta.initial_steps else Init(mean=1)
    return {
        "decay": Projection("key_proj", embed=width, head=delta.heads),
        "decay_bias": Weight(steps, head=delta.heads),
        "log_rate": Weight(Init(log_of_uniform=(0.01, 16)), head=delta.heads),
        "gate": Projection("query_proj", embed=width, heads=delta.heads * delta.value_dim),
        "out_norm_gain": Weight(Init(mean=1), norm=delta.value_dim),  # Not a Norm, as norm_gain_offset leaves it be.
    }


class DeltaPart(Mixer):
    name, builder = "delta_attention", "maxtext.layers.delta_rule.module:build"

    @property
    def delta(self) -> DeltaSpec:
        assert self.model.delta
        return self.model.delta

    def weights(self) -> Table:
        return delta_weights(self.model, self.delta)

    def flops(self, length: int) -> float:
        return 30 * self.delta.heads * self.delta.key_dim * self.delta.value_dim

    def widths(self) -> dict[str, float]:
        return {**super().widths(), "context": self.delta.heads * self.delta.value_dim}

    def kept_widths(self) -> dict[str, float]:
        """With the output goes a row of its chunk's triangular inverse."""
        return self.widths() | {"context": self.delta.heads * (self.delta.value_dim + USUAL_CHUNK)}

    def scratch_bytes(self) -> float:
        return DELTA_COPIES * 4 * self.delta.heads * (self.delta.key_dim + self.delta.value_dim)

    def named_splits(self, config: Speed) -> Splits:
        return {TOKENS: {"kda_num_heads": self.delta.heads}}

    def maxtext_path(self, weight: str) -> str:
        return f"self_attention/{weight.replace('.', '/')}"


class GatedDeltaPart(DeltaPart):
    name = "gated_delta"

    def scratch_bytes(self) -> float:
        return super().scratch_bytes() * SCALAR_DELTA_COPIES / DELTA_COPIES

    def named_splits(self, config: Speed) -> Splits:
        keys = {"gdn_num_key_heads x gdn_key_head_dim": (self.delta.key_heads or self.delta.heads) * self.delta.key_dim}
        return {TOKENS: {"gdn_num_value_heads": self.delta.heads}, TENSOR: keys if self.splits_by_hand(config) else {}}
