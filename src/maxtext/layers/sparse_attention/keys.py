"""The keys of the indexer and of its training, under MaxText's names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field

from maxtext.configs.fields import Count, Needs, NonNegative
from maxtext.layers.attention.keys import AttentionKeys, AttentionSpec
from maxtext.layers.block_sparse_attention.keys import BlockSparseKeys
from maxtext.layers.indexer.keys import IndexedSpec

FULL, SHARED = "F", "S"  # In index_share_pattern: a layer with an indexer, and one that reuses the latest choice.
WITHOUT_INDEXER = ("global", "local_sliding", "chunk")  # Values of attention_type.


class IndexerKeys(AttentionKeys):
    use_indexer: bool
    indexer_n_heads: Count
    indexer_head_dim: Count
    indexer_topk: Count
    indexer_rope_interleave: bool
    use_index_share: bool
    index_share_pattern: Annotated[str, BeforeValidator(lambda value: str(value).upper()), Field(pattern="^F[FS]*$")]

    @property
    def has_sparse_latent_attention(self) -> bool:
        return self.use_indexer and self.is_latent

    @property
    def indexer_pattern(self) -> str:
        """FULL or SHARED for each layer. The pattern repeats over all layers, whatever their mixers."""
        pattern = self.index_share_pattern if self.use_index_share else FULL
        return "".join(pattern[number % len(pattern)] for number in range(self.num_decoder_layers))

    def problems(self) -> Iterator[str]:
        if self.use_indexer and self.attention_type in WITHOUT_INDEXER:
            yield f"use_indexer=true cannot be used with attention_type={self.attention_type}. Set attention_type=mla."
        if not self.has_sparse_latent_attention:
            return
        if not self.q_lora_rank:
            yield "use_indexer=true makes the indexer's queries from the narrow query. Set a q_lora_rank above 0."
        if self.indexer_head_dim < self.qk_rope_head_dim and self.rope_type != "nope":
            yield (
                f"indexer_head_dim={self.indexer_head_dim} must hold the qk_rope_head_dim={self.qk_rope_head_dim} "
                "elements that take RoPE. Raise it."
            )
        if self.attn_logits_soft_cap:
            yield "use_indexer=true cannot be used with attn_logits_soft_cap. Set that to 0."
        letters = [own for own, base in zip(self.layer_letters, self.layer_pattern, strict=True) if base in "GL"]
        if others := set(letters) - {"G"}:
            yield f"use_indexer=true replaces G layers, and attention_pattern has {min(others)} too. Use only G."
        elif self.indexer_pattern[self.layer_letters.index("G")] == SHARED:
            yield "index_share_pattern has an S for the first attention layer, which has no choice to reuse. Use an F."

    def needs(self) -> Needs:
        yield "use_indexer=true", self.use_indexer, "indexer_n_heads indexer_head_dim indexer_topk"
        yield "a G in attention_pattern", self.has_attention, "use_indexer indexer_loss_scaling_factor"
        latent = "indexer_rope_interleave use_index_share"
        yield "use_indexer=true and attention_type=mla", self.has_sparse_latent_attention, latent
        yield "use_index_share=true", self.use_index_share, "index_share_pattern"


class IndexerLossKeys(BlockSparseKeys, IndexerKeys):
    """Holds the keys that only affect training, which a preset does not fix and a resumed run may change."""

    indexer_loss_scaling_factor: NonNegative
    indexer_sparse_training: bool

    @property
    def has_indexer(self) -> bool:
        return self.use_indexer or self.chooses_blocks

    def needs(self) -> Needs:
        yield "use_indexer=true or index_select_budget", self.has_indexer, "indexer_loss_scaling_factor"
        trained = self.has_indexer and self.indexer_loss_scaling_factor > 0
        yield "an indexer_loss_scaling_factor above 0", trained, "indexer_sparse_training"


@dataclass(frozen=True)
class IndexerLoss:
    """How a model's indexers are trained."""

    weight: float
    sparse: bool  # If false, this is the dense warm-up, in which attention sees every earlier token.


@dataclass(frozen=True, kw_only=True)
class SparseSpec(IndexedSpec):
    """The settings of one layer of sparse latent attention, whose blocks are single tokens."""

    indexer_neighbours: bool  # Whether the indexer's RoPE pairs elements 2i and 2i + 1.


def indexer_loss_of(config: IndexerLossKeys) -> IndexerLoss | None:
    """Returns how the indexers are trained, or None if they are not."""
    weight = config.indexer_loss_scaling_factor
    return IndexerLoss(weight, config.indexer_sparse_training) if config.has_indexer and weight else None


def sparse_of(config: IndexerKeys, attention: AttentionSpec, number: int) -> SparseSpec:
    return SparseSpec(
        None,
        attention.rope,
        indexer_heads=config.indexer_n_heads,
        indexer_dim=config.indexer_head_dim,
        top_k=config.indexer_topk,
        indexer_neighbours=config.indexer_rope_interleave,
        has_indexer=config.indexer_pattern[number] == FULL,
    )
