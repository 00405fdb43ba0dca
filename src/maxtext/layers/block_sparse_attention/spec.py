"""Attention on chosen blocks as a part: its weights, its cache and its costs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from maxtext.configs.schema import Model
from maxtext.layers.block_sparse_attention.keys import block_sparse_of
from maxtext.layers.indexer.spec import IndexedAttention, indexer_weights
from maxtext.layers.part import Buffer
from maxtext.layers.table import Norm, Projection, Table
from maxtext.specs.model import Sublayer
from maxtext.specs.remat import ROUTES


class BlockSparseAttention(IndexedAttention):
    """Attention in which a query sees the blocks of tokens that an indexer scores highest, and its unfinished block."""

    name = "block_sparse_attention"

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        return config.chooses_blocks and config.layer_letters[number] == "G"

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        return replace(sublayer, settings=block_sparse_of(config, number))

    def weights(self) -> Table:
        width, heads, dim = self.model.emb_dim, self.sparse.indexer_heads, self.sparse.indexer_dim
        indexer: Table = {
            "query": Projection("query_proj", embed=width, indexer=heads * dim),
            "key": Projection("key_proj", embed=width, head=dim),
            "query_norm": Norm(dim),
            "key_norm": Norm(dim),
        }
        return {**super().weights(), "indexer": indexer_weights(self.model, indexer)}

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        from maxtext.layers.block_sparse_attention import forward

        return forward.forward(self, weights, x, context)

    def cache(self, length: int) -> Mapping[str, Buffer] | None:
        return {**(super().cache(length) or {}), "indexer_keys": Buffer(length, self.sparse.indexer_dim)}

    def trials(self, job: Any) -> Iterable[Any]:
        from maxtext.layers.block_sparse_attention import check

        if self.is_dense(job.config.max_target_length):
            yield from super().trials(job)
        else:
            yield check.block_attention_trial(job, self.sparse, self.sized.head_dim)

    def kept_widths(self) -> dict[str, float]:
        """Adds the choice, the indexer's operands, and the target of its loss."""
        sparse = self.sparse
        widths = self.widths() | {ROUTES: 2 * sparse.top_k}
        if loss := self.model.indexer_loss:
            widths["query_proj"] += sparse.indexer_heads * sparse.indexer_dim
            widths["key_proj"] += sparse.indexer_dim
            widths["context"] += 2 * sparse.most_seen * loss.sparse
        return widths

    def scratch_bytes(self) -> float:
        """Counts the indices of the tokens that a query sees, and their probabilities."""
        return 8 * self.sparse.most_seen
