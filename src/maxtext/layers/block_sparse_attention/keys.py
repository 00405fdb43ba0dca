"""The keys of attention on chosen blocks, under MaxText's names, and their checks."""

from collections.abc import Iterator

from maxtext.configs.fields import Count, Natural, Needs
from maxtext.layers.attention.keys import AttentionKeys, attention_of
from maxtext.layers.indexer.keys import IndexedSpec


class BlockSparseKeys(AttentionKeys):
    index_select_budget: Natural
    index_select_block_size: Count
    index_n_heads: Count
    index_kv_heads: Count
    index_head_dim: Count

    @property
    def chooses_blocks(self) -> bool:
        return self.index_select_budget > 0 and "G" in self.layer_letters

    def problems(self) -> Iterator[str]:
        return _problems(self) if self.chooses_blocks else iter(())

    def needs(self) -> Needs:
        yield "a G in attention_pattern", "G" in self.layer_letters, "index_select_budget"
        sizes = "index_select_block_size index_n_heads index_kv_heads index_head_dim"
        yield "an index_select_budget above 0", self.chooses_blocks, sizes


def _problems(config: BlockSparseKeys) -> Iterator[str]:
    if (budget := config.index_select_budget) % (size := config.index_select_block_size):
        yield f"index_select_budget={budget} must be a multiple of index_select_block_size={size}."
    if config.index_kv_heads != 1:
        yield f"index_kv_heads={config.index_kv_heads} is not supported. The indexer has one head of keys, so set 1."
    if config.attention_type != "global":
        yield f"index_select_budget cannot be used with attention_type={config.attention_type}. Set it to global."
    turned = int((config.global_head_dim or config.head_dim) * config.partial_rotary_factor)
    if config.rope_type != "nope" and turned > config.index_head_dim:
        yield (
            f"index_head_dim={config.index_head_dim} must hold the {turned} elements of a head that take RoPE. "
            "Raise it, or lower partial_rotary_factor."
        )
    for key in ("attn_logits_soft_cap", "use_qk_clip"):
        if getattr(config, key, False):
            yield f"index_select_budget cannot be used with {key}. Turn one off."


def block_sparse_of(config: BlockSparseKeys, number: int) -> IndexedSpec:
    attention = attention_of(config, "G", number)
    return IndexedSpec(
        None,
        attention.rope,
        attention.heads,
        indexer_heads=config.index_n_heads,
        indexer_dim=config.index_head_dim,
        block_size=config.index_select_block_size,
        top_k=config.index_select_budget // config.index_select_block_size,
    )
