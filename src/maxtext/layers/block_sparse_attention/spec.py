"""Attention on chosen blocks as a part: its weights, its cache and its costs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from maxtext.configs.schema import Model
from maxtext.layers.attention.spec import Attention
from maxtext.layers.block_sparse_attention.keys import BlockSparseSpec, block_sparse_of
from maxtext.layers.part import Buffer
from maxtext.layers.table import Norm, Projection, Table
from maxtext.specs.kernels import KernelRequest, Tuning
from maxtext.specs.model import Sublayer
from maxtext.specs.remat import ROUTES


class BlockSparseAttention(Attention):
    """Attention in which a query sees the blocks of tokens that an indexer scores highest, and its unfinished block."""

    name = "block_sparse_attention"
    switches_settings = takes_branches = False

    @classmethod
    def in_layer(cls, config: Model, number: int) -> bool:
        return config.chooses_blocks and config.layer_letters[number] == "G"

    @classmethod
    def placed(cls, config: Model, number: int, sublayer: Sublayer) -> Sublayer:
        return replace(sublayer, settings=block_sparse_of(config, number))

    @property
    def sparse(self) -> BlockSparseSpec:
        return self.settings

    def is_dense(self, length: int) -> bool:
        """Returns whether training attends to every earlier token in sequences of this length."""
        loss = self.model.indexer_loss
        return length <= self.sparse.most_seen or bool(loss and not loss.sparse)

    def weights(self) -> Table:
        width, heads, dim = self.model.emb_dim, self.sparse.indexer_heads, self.sparse.indexer_dim
        indexer = {
            "query": Projection("query_proj", embed=width, indexer=heads * dim),
            "key": Projection("key_proj", embed=width, head=dim),
            "query_norm": Norm(dim),
            "key_norm": Norm(dim),
        }
        for entry in indexer.values():
            entry.trained = self.model.indexer_loss is not None  # So that an indexer without a loss does not decay.
        return {**super().weights(), "indexer": indexer}

    def forward(self, weights: Any, x: Any, context: Any) -> Any:
        from maxtext.layers.block_sparse_attention import forward

        return forward.forward(self, weights, x, context)

    def cache(self, length: int) -> Mapping[str, Buffer] | None:
        return {**(super().cache(length) or {}), "indexer_keys": Buffer(length, self.sparse.indexer_dim)}

    def tuned(self, tuning: Tuning, request: KernelRequest) -> Tuning:
        tuning, loss = super().tuned(tuning, request), self.model.indexer_loss
        if not loss:
            return tuning.with_remark(
                "the indexer is not trained. To train it, set indexer_loss_scaling_factor=1 "
                "indexer_sparse_training=true"
            )
        if not loss.sparse:
            return tuning.with_remark(
                "indexer_sparse_training=false is the indexer's warm-up, in which attention is dense. The other "
                "weights train too, unless trainable_parameters_mask=[indexer] freezes them"
            )
        return tuning

    def trials(self, job: Any) -> Iterable[Any]:
        from maxtext.layers.block_sparse_attention import check

        if self.is_dense(job.config.max_target_length):
            yield from super().trials(job)
        else:
            yield check.block_attention_trial(job, self.sparse, self.sized.head_dim)

    def flops(self, length: int) -> float:
        """Counts attention on the chosen blocks and the indexer's scores, as if the sequence were one document."""
        per_token = 2 * self.sparse.indexer_heads * self.sparse.indexer_dim / self.sparse.block_size
        seen = self._scores(length)[1]
        choosing = 0 if self.is_dense(length) else length / 2
        learning = 3 * (seen - seen**2 / (2 * length)) if self.model.indexer_loss else 0
        return super().flops(length) + per_token * (choosing + learning)

    def flops_as_olmo_core(self, length: int) -> tuple[float, float]:
        gains, attention = super().flops_as_olmo_core(length)
        return gains, attention + self.flops(length) - super().flops(length)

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

    def _scores(self, length: int) -> tuple[int, int]:
        return super()._scores(length)[0], length if self.is_dense(length) else self.sparse.most_seen
