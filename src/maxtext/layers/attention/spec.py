"""Attention as a part: its weights, cache, kernel and costs."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from maxtext.configs.schema import Model, Speed
from maxtext.layers.attention import kernels
from maxtext.layers.attention.keys import AttentionSpec, attention_of
from maxtext.layers.attention.latent_keys import LatentSpec
from maxtext.layers.part import Buffer, Mixer, Output, Splits
from maxtext.layers.table import Entry, Init, Norm, Projection, Table, Weight
from maxtext.specs.kernels import KernelRequest, Tuning
from maxtext.specs.layout import TENSOR
from maxtext.specs.model import ModelSpec, Sublayer


def with_heads(model: ModelSpec, attention: AttentionSpec | None) -> ModelSpec:
    """Returns the model with the heads of one layer, which may have a size of their own."""
    if not attention or not (heads := attention.heads):
        return model
    scales = replace(model.scales, query=model.scales.query * heads.query_scale)
    return replace(model, kv_heads=heads.kv_heads, head_dim=heads.head_dim, scales=scales)


def mean_seen(most: int, total: int) -> float:
    """Returns how many of `total` earlier keys a query sees on average, if it sees at most `most`."""
    most = min(most, total)
    return most - most**2 / (2 * total) if total else 0.0


class Attention(Mixer):
    """Causal softmax attention: multi-head, grouped-query or latent, and global or within a window."""

    name, letter = "attention", "G"
    switches_settings = takes_branches = True

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        settings = attention_of(config, config.layer_pattern[number], number)
        has_own_shape = settings.heads and cls is Attention  # A plug-in has one stack, for its one letter.
        return replace(sublayer, settings=settings, stack="global_attention" if has_own_shape else sublayer.stack)

    @property
    def attention(self) -> AttentionSpec | None:
        return self.settings

    @cached_property
    def sized(self) -> ModelSpec:
        return with_heads(self.model, self.attention)

    def weights(self) -> Table:
        model, options = self.sized, self.model.attention_options
        latent, values = model.latent or model.counted.latent, model.query_heads * model.value_dim
        table = _latent(model, latent) if latent else self._projections()
        table["out"] = Projection("out_proj", bias=options.out_bias, heads=values, embed=model.emb_dim)
        if model.qk_norm and model.qk_norm != "rotated":
            table["query_norm"] = Norm(*model.qk_gains(model.query_heads))
            table["key_norm"] = Norm(*model.qk_gains(model.kv_heads))
        if model.attention_gate:
            table["gate"] = Projection("query_proj", bias=options.gate_bias, embed=model.emb_dim, heads=values)
        if model.scalable_softmax:
            table["softmax_scale"] = Weight(Init(mean=1), head=model.query_heads)
        if options.sinks or model.counted.attention_sinks:
            table["sinks"] = Weight(Init(), head=model.query_heads)
        return table

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        return self.attend(weights, self.project(weights, x, context), context)

    def project(self, weights: Any, x: Any, context: Any) -> Any:
        """Returns a named tuple whose `query`, `key` and `value` are [sequence, token, head, dim], before RoPE."""
        from maxtext.layers.attention import forward

        return forward.project(self, weights, x, context)

    def attend(self, weights: Any, projected: Any, context: Any) -> Output:
        """Applies RoPE, the job's attention kernel or the cache, and the output projection to `project`'s result."""
        from maxtext.layers.attention import forward

        return forward.attend(self, weights, projected, context)

    def cache(self, length: int) -> Mapping[str, Buffer] | None:
        model = self.sized
        return {
            "keys": Buffer(length, model.kv_heads, model.head_dim),
            "values": Buffer(length, model.kv_heads, model.value_dim),
        }

    def ropes(self) -> Iterable[Hashable]:
        return [self.attention.rope] if self.attention and self.attention.rope else []

    def tuned(self, tuning: Tuning, request: KernelRequest) -> Tuning:
        return kernels.tuned(tuning, self.model, request)

    def trials(self, job: Any) -> Iterable[Any]:
        from maxtext.layers.attention import check

        window = self.attention and self.attention.window
        yield check.attention_trial(
            job, window if window and window < job.config.max_target_length else None, self.sized
        )

    def query_weights(self) -> list[str]:
        """Returns the last weights before the scores into which a factor on all queries can be folded."""
        last = ("query_norm.scale",) if self.model.qk_norm else ("query.kernel", "query.bias", "query_up.kernel")
        return [name for name in last if name in self.entries]

    def clip_powers(self) -> dict[str, list[float]]:
        """Returns, for each weight that QK-clip scales, the power of a head's factor on each of that head's outputs.

        Queries and keys share the factor, except where other heads, or the values, use the same keys.
        """
        model, size = self.sized, self.sized.head_dim
        if latent := model.latent:
            own = [0.5] * (size - latent.rope_dim)
            queries = dict.fromkeys(self.query_weights(), own + [1.0] * latent.rope_dim)
            return queries | {"key_value_up.kernel": own + [0.0] * latent.value_dim}
        if model.kv_heads < model.query_heads or "value" not in self.table:
            return dict.fromkeys(self.query_weights(), [1.0] * size)
        return {name: [0.5] * size for name in self.entries if name.startswith(("query.", "key."))}

    def flops(self, length: int) -> float:
        """Counts only the scores that the causal mask and the window leave, as if the sequence were one document."""
        per_score, seen = self._scores(length)
        if self.attention and self.attention.chunked:
            return per_score * (length // seen * seen**2 + (length % seen) ** 2) / (2 * length)
        return per_score * mean_seen(seen, length)

    def flops_as_olmo_core(self, length: int) -> tuple[float, float]:
        """Counts as OLMo-core does: with the norms' gains, and with the whole diagonal of the mask."""
        per_score, seen = self._scores(length)
        gains = sum(entry.size for entry in self.entries.values() if not entry.multiplies)
        return 6 * gains, per_score * (seen * (seen + 1) // 2 + (length - seen) * seen) // length

    def widths(self) -> dict[str, float]:
        model = self.sized
        return {
            "query_proj": model.query_heads * model.head_dim * (1 + model.attention_gate),
            "key_proj": model.kv_heads * model.head_dim,
            "value_proj": model.kv_heads * model.value_dim,
            "context": model.query_heads * model.value_dim,
            "out_proj": model.emb_dim,
        }

    def named_splits(self, config: Speed) -> Splits:
        sizes = {"base_num_query_heads": self.sized.query_heads}
        if self.splits_by_hand(config):
            has_own_heads = self.sized is not self.model
            keys = "global_num_kv_heads x global_head_dim" if has_own_heads else "base_num_kv_heads x head_dim"
            sizes[keys] = self.sized.kv_heads * self.sized.head_dim
        return {TENSOR: sizes}

    def maxtext_path(self, weight: str) -> str:
        return f"self_attention/{weight.replace('.', '/')}"

    def _projections(self) -> dict[str, Entry]:
        model, bias = self.sized, self.model.attention_options.bias
        width, queries, keys = model.emb_dim, model.query_heads * model.head_dim, model.kv_heads * model.head_dim
        table: dict[str, Entry] = {
            "query": Projection("query_proj", model.folded_query_scale, bias=bias, embed=width, heads=queries),
            "key": Projection("key_proj", bias=bias, embed=width, heads=keys),
            "value": Projection("value_proj", bias=bias, embed=width, heads=keys),
        }
        if self.attention and self.attention.heads and self.attention.heads.keys_as_values:
            del table["value"]
        return table

    def _scores(self, length: int) -> tuple[int, int]:
        """Returns the FLOPs of one score over all heads, and the most keys that a query sees."""
        window = self.attention and self.attention.window
        return 6 * self.sized.query_heads * (self.sized.head_dim + self.sized.value_dim), min(window or length, length)


def _latent(model: ModelSpec, latent: LatentSpec) -> dict[str, Entry]:
    width, bias, rank = model.emb_dim, model.attention_options.bias, latent.key_value_rank
    queries, gain = model.query_heads * model.head_dim, model.folded_query_scale
    table: dict[str, Entry] = {"query": Projection("query_proj", gain, embed=width, heads=queries)}
    if latent.query_rank:
        table = {
            "query_down": Projection("query_proj", bias=bias, embed=width, rank=latent.query_rank),
            "query_rank_norm": Norm(latent.query_rank, epsilon=latent.norm_epsilon),
            "query_up": Projection("query_proj", gain, rank=latent.query_rank, heads=queries),
        }
    keys_and_values = model.query_heads * (model.head_dim - latent.rope_dim + latent.value_dim)
    return table | {
        "key_value_down": Projection("key_proj", bias=bias, embed=width, rank=rank + latent.rope_dim),
        "key_value_norm": Norm(rank, epsilon=latent.norm_epsilon),
        "key_value_up": Projection("key_proj", rank=rank, heads=keys_and_values),
    }
