"""The settings of a layer in which an indexer chooses the tokens that attention sees."""

from dataclasses import dataclass

from maxtext.layers.attention.keys import AttentionSpec


@dataclass(frozen=True, kw_only=True)
class IndexedSpec(AttentionSpec):
    """The settings of attention over the `top_k` blocks of tokens that an indexer scores highest."""

    indexer_heads: int
    indexer_dim: int
    top_k: int
    block_size: int = 1
    has_indexer: bool = True  # If false, the layer reuses the choice of the latest layer that has one.

    @property
    def most_seen(self) -> int:
        """The tokens of a query's chosen blocks and of its unfinished one. No shorter document has any left out."""
        return (self.top_k + 1) * self.block_size - 1
