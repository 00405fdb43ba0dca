"""Mamba-2 as a part: its weights, cache, kernel and costs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from maxtext.configs.schema import Model, Speed
from maxtext.layers.mamba import kernels
from maxtext.layers.mamba.keys import MambaSpec, mamba_of
from maxtext.layers.part import Buffer, Mixer, Splits
from maxtext.layers.table import Entry, Init, Projection, Table, Weight
from maxtext.specs.kernels import KernelRequest, Tuning
from maxtext.specs.layout import TENSOR, TOKENS
from maxtext.specs.model import Sublayer

CONVOLVED = ("query", "key", "value")
INITIAL_STEPS, INITIAL_RATES = (0.001, 0.1), (1, 16)
# Read from the H100 compiler: float32 copies of the values in a backward pass, and passes over the values.
VALUE_COPIES, VALUE_PASSES = 15, 95


class Mamba(Mixer):
    """The Mamba-2 block. Its C, B and x are named query, key and value, as in the paper's dual form."""

    letter = "M"

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        return replace(sublayer, settings=mamba_of(config))

    @property
    def mamba(self) -> MambaSpec:
        return self.settings

    def weights(self) -> Table:
        mamba, width, bias = self.mamba, self.model.emb_dim, self.mamba.projection_bias
        keys, values = mamba.groups * mamba.state_dim, mamba.heads * mamba.head_dim
        table: dict[str, Entry] = {
            "query": Projection("query_proj", bias=bias, embed=width, heads=keys),
            "key": Projection("key_proj", bias=bias, embed=width, heads=keys),
            "value": Projection("value_proj", bias=bias, embed=width, heads=values),
            "gate": Projection("query_proj", bias=bias, embed=width, heads=values),
            "step": Projection("key_proj", bias=bias, embed=width, head=mamba.heads),
            "out": Projection("out_proj", bias=bias, heads=values, embed=width),
            "step_bias": Weight(Init(softplus_between=INITIAL_STEPS), head=mamba.heads),
            "log_rate": Weight(Init(log_of_uniform=INITIAL_RATES), head=mamba.heads),
            "skip": Weight(Init(mean=1), head=mamba.heads),
            "out_norm_gain": Weight(Init(mean=1), norm=values),
        }
        taps = Init(std=(3 * mamba.taps) ** -0.5)  # The spread in the authors' code, whatever the matrices have.
        for name in CONVOLVED:
            channels = table[name].shape[1]
            table[f"{name}_conv"] = Weight(taps, multiplies=True, channel=channels, one=1, tap=mamba.taps)
            if mamba.conv_bias:
                table[f"{name}_conv_bias"] = Weight(Init(), channel=channels)
        return table

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        from maxtext.layers.mamba.forward import mamba_block

        return mamba_block(self.mamba, self.model.norm_epsilon, weights, x, context)

    def cache(self, length: int) -> Mapping[str, Buffer] | None:
        mamba = self.mamba
        latest = {name: Buffer(mamba.taps - 1, self.entries[f"{name}_conv"].shape[0]) for name in CONVOLVED}
        return latest | {"state": Buffer(mamba.heads, mamba.state_dim, mamba.head_dim, dtype="float32")}

    def tuned(self, tuning: Tuning, request: KernelRequest) -> Tuning:
        return kernels.tuned(tuning, request)

    def trials(self, job: Any) -> Iterable[Any]:
        from maxtext.layers.mamba import check

        if kernels.chunk_size(job.tuning) > 1:
            yield check.state_space_trial(job, self.mamba)

    def flops(self, length: int) -> float:
        """Counts writing to the state and reading it, which is the least that any chunk size needs."""
        return 12 * self.mamba.heads * self.mamba.state_dim * self.mamba.head_dim

    def widths(self) -> dict[str, float]:
        return {**super().widths(), "context": self.mamba.heads * self.mamba.head_dim}

    def scratch_bytes(self) -> float:
        return VALUE_COPIES * 4 * self.mamba.heads * self.mamba.head_dim

    def moved_elements(self) -> float | None:
        return VALUE_PASSES * self.mamba.heads * self.mamba.head_dim

    def named_splits(self, config: Speed) -> Splits:
        keys = {"mamba_num_groups x mamba_state_dim": self.mamba.groups * self.mamba.state_dim}
        return {TOKENS: {"mamba_num_heads": self.mamba.heads}, TENSOR: keys if self.splits_by_hand(config) else {}}
