"""Sparse attention as a part: its weights, what it shares with later layers, its cache and its costs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from maxtext.configs.schema import Model
from maxtext.layers.attention.keys import attention_of
from maxtext.layers.attention.latent_keys import LatentSpec
from maxtext.layers.attention.spec import Attention
from maxtext.layers.indexer.spec import IndexedAttention, in_warm_up, indexer_weights
from maxtext.layers.part import Buffer
from maxtext.layers.sparse_attention.keys import SparseSpec, sparse_of
from maxtext.layers.table import Init, Projection, Table, Weight
from maxtext.specs.kernels import KernelRequest, Tuning
from maxtext.specs.model import Sublayer
from maxtext.specs.remat import ROUTES
from maxtext.specs.sparse import gathers_entries

CHOSEN = "chosen_tokens"
SHARED_OPERANDS = ("indexer_query", "indexer_key", "indexer_weights")
MAXTEXT_NAMES = {
    "query.kernel": "wq_b/kernel",
    "key.kernel": "wk/kernel",
    "key_gain": "k_norm/scale",
    "key_bias": "k_norm/bias",
    "weights.kernel": "weights_proj/kernel",
}


class SparseAttention(IndexedAttention):
    """Latent attention in which each query sees only the indexer_topk earlier tokens that an indexer scores highest.

    A layer that reuses an earlier layer's choice has no indexer, so its weights are in plain attention's stack.
    """

    name = "sparse_attention"

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        return config.has_sparse_latent_attention and config.layer_letters[number] == "G"

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        settings = sparse_of(config, attention_of(config, "G", number), number)
        return replace(sublayer, settings=settings, stack=cls.name if settings.has_indexer else Attention.name)

    @property
    def sparse(self) -> SparseSpec:
        return self.settings

    @property
    def latent(self) -> LatentSpec:
        assert self.model.latent
        return self.model.latent

    @cached_property
    def loss_shares(self) -> list[float]:
        """Each layer's factor on its KL divergence, by the layer's number.

        As in MaxText, an indexer's loss is the mean over the layers that use its choice, and the sum of those losses is
        divided by the number of sparse layers.
        """
        groups: list[list[int]] = []
        for number, layer in enumerate(self.model.every_layer):
            if settings := layer.find(SparseSpec):
                groups += [[]] if settings.has_indexer else []
                groups[-1].append(number)
        layers = sum(map(len, groups))
        shares = {number: 1 / (len(group) * layers) for group in groups for number in group}
        return [shares.get(number, 0.0) for number in range(len(self.model.every_layer))]

    def weights(self) -> Table:
        if not self.sparse.has_indexer:
            return super().weights()
        width, heads, dim = self.model.emb_dim, self.sparse.indexer_heads, self.sparse.indexer_dim
        indexer: Table = {
            "query": Projection("query_proj", rank=self.latent.query_rank, heads=heads * dim),
            "key": Projection("key_proj", embed=width, head=dim),
            "key_gain": Weight(Init(mean=1), norm=dim),
            "key_bias": Weight(Init(), norm=dim),
            "weights": Projection("query_proj", embed=width, head=heads),
        }
        return {**super().weights(), "indexer": indexer_weights(self.model, indexer)}

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        from maxtext.layers.sparse_attention import forward

        return forward.forward(self, weights, x, context)

    def cache(self, length: int) -> Mapping[str, Buffer] | None:
        latents = {"latents": Buffer(length, 1, self.latent.key_value_rank + self.latent.rope_dim)}
        return latents | ({"indexer_keys": Buffer(length, self.sparse.indexer_dim)} if self.sparse.has_indexer else {})

    def shares(self) -> Mapping[str, Buffer]:
        """Returns the choice, if a layer reuses it. That layer's loss also needs the indexer's operands."""
        if all(each.has_indexer for each in self.model.find_all(SparseSpec)):
            return {}
        heads, dim = self.sparse.indexer_heads, self.sparse.indexer_dim
        operands = Buffer(heads, dim), Buffer(dim), Buffer(heads, dtype="float32")
        trained = dict(zip(SHARED_OPERANDS, operands, strict=True)) if self.model.indexer_loss else {}
        return {CHOSEN: Buffer(self.sparse.top_k, dtype="int32")} | trained

    def tuned(self, tuning: Tuning, request: KernelRequest) -> Tuning:
        tuning = super().tuned(tuning, request)
        gathers = gathers_entries(request.config.max_target_length, self.sparse.top_k, tuning.platform)
        if tuning.quantization.name and gathers and not in_warm_up(self.model):
            return tuning.with_remark("sparse attention applies key_value_up to each head apart, without quantization")
        return tuning

    def trials(self, job: Any) -> Iterable[Any]:
        from maxtext.layers.sparse_attention import check

        if self.is_dense(job.config.max_target_length):
            yield from super().trials(job)
        else:
            yield check.sparse_attention_trial(job, self.sparse, self.latent)

    def kept_widths(self) -> dict[str, float]:
        """Adds the choice, the indexer's queries, and the target of its loss."""
        sparse = self.sparse
        widths = self.widths() | {ROUTES: 2 * sparse.top_k * sparse.has_indexer}
        if self.model.indexer_loss:
            widths["query_proj"] += sparse.has_indexer * sparse.indexer_heads * sparse.indexer_dim
            widths["context"] += 2 * sparse.top_k * self.model.indexer_loss.sparse
        return widths

    def scratch_bytes(self) -> float:
        """Counts the queries and the outputs in the latent's width, with their gradients, at two bytes each."""
        return 4 * self.model.query_heads * (2 * self.latent.key_value_rank + self.latent.rope_dim)

    def maxtext_path(self, weight: str) -> str:
        own = MAXTEXT_NAMES.get(weight.removeprefix("indexer.")) if weight.startswith("indexer.") else None
        return f"self_attention/indexer/{own}" if own else super().maxtext_path(weight)
