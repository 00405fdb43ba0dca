"""KDA and Gated DeltaNet as a part: their weights, cache, kernel and costs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from maxtext.configs.schema import Model, Speed
from maxtext.layers.delta_rule import kernels
from maxtext.layers.delta_rule.keys import DeltaSpec
from maxtext.layers.part import Buffer, Mixer, Splits
from maxtext.layers.table import Entry, Init, Norm, Projection, Table, Weight, matrix_init
from maxtext.specs.kernels import KernelRequest, Tuning
from maxtext.specs.layout import TENSOR, TOKENS
from maxtext.specs.model import ModelSpec, Sublayer

DELTA_COPIES = 35  # Float32 copies of the keys and values in a backward pass, read from the H100 compiler.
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


class DeltaRule(Mixer):
    """Linear attention by the gated delta rule: KDA, or with delta_type=gdn Gated DeltaNet."""

    name, letter = "delta_attention", "K"

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        return replace(sublayer, stack="gated_delta") if cls is DeltaRule and config.delta_type == "gdn" else sublayer

    @property
    def delta(self) -> DeltaSpec:
        assert self.model.delta
        return self.model.delta

    def weights(self) -> Table:
        return delta_weights(self.model, self.delta)

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        from maxtext.layers.delta_rule.forward import gated_delta_net, kimi_delta_attention

        return (gated_delta_net if self.delta.scalar_decay else kimi_delta_attention)(self.delta, weights, x, context)

    def cache(self, length: int) -> Mapping[str, Buffer] | None:
        delta = self.delta
        convolutions = ("query_conv", "key_conv", "value_conv")
        latest = {name: Buffer(delta.taps - 1, self.entries[name].shape[0]) for name in convolutions}
        return latest | {"state": Buffer(delta.heads, delta.key_dim, delta.value_dim, dtype="float32")}

    def tuned(self, tuning: Tuning, request: KernelRequest) -> Tuning:
        return kernels.tuned(tuning, self.model, self.delta, request)

    def trials(self, job: Any) -> Iterable[Any]:
        from maxtext.layers.delta_rule import check

        if job.tuning.delta_chunk > 1:
            yield check.delta_rule_trial(job, self.delta)

    def flops(self, length: int) -> float:
        return 30 * self.delta.heads * self.delta.key_dim * self.delta.value_dim

    def widths(self) -> dict[str, float]:
        return {**super().widths(), "context": self.delta.heads * self.delta.value_dim}

    def kept_widths(self) -> dict[str, float]:
        """Adds a row of the chunk's triangular inverse, which is saved with each token's output."""
        return self.widths() | {"context": self.delta.heads * (self.delta.value_dim + USUAL_CHUNK)}

    def scratch_bytes(self) -> float:
        copies = SCALAR_DELTA_COPIES if self.delta.scalar_decay else DELTA_COPIES
        return copies * 4 * self.delta.heads * (self.delta.key_dim + self.delta.value_dim)

    def named_splits(self, config: Speed) -> Splits:
        delta = self.delta
        if not delta.scalar_decay:
            return {TOKENS: {"kda_num_heads": delta.heads}}
        keys = {"gdn_num_key_heads x gdn_key_head_dim": delta.key_heads * delta.key_dim}
        return {TOKENS: {"gdn_num_value_heads": delta.heads}, TENSOR: keys if self.splits_by_hand(config) else {}}

    def maxtext_path(self, weight: str) -> str:
        return f"self_attention/{weight.replace('.', '/')}"
