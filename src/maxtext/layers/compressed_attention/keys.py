"""The keys of compressed attention (attention_type=compressed), their checks, and what they mean for a layer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from maxtext.configs.fields import Count, Natural, Needs, divisors
from maxtext.layers.attention.keys import NOT_LATENT, RopeSpec, attention_of
from maxtext.layers.sparse_attention.keys import IndexerKeys

# The kinds of layer, which are also the names of their stacks.
SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
NOT_COMPRESSED = [  # The keys that must be off with compressed attention.
    *NOT_LATENT,
    "attention_bias",
    "attention_out_bias",
    "use_attention_gate",
    "use_scalable_softmax",
    "attn_logits_soft_cap",
    "chunk_attn_window_size",
    "nope_layers",
    "use_qk_clip",
    "query_position_scale",
]


class CompressedKeys(IndexerKeys):
    compress_ratios: tuple[Natural, ...]
    sparse_compress_ratio: Count
    compressed_rope_max_timescale: Annotated[float, Field(gt=1)]
    o_groups: Natural
    o_lora_rank: Natural

    @property
    def is_compressed(self) -> bool:
        return self.attention_type == "compressed"

    @property
    def layer_ratios(self) -> list[int]:
        """Each layer's compression ratio, which is 0 if it has only its window."""
        ratios = self.compress_ratios or (0,)
        return [ratios[number % len(ratios)] for number in range(self.num_decoder_layers)]

    @property
    def has_compressed_indexer(self) -> bool:
        return self.is_compressed and self.sparse_compress_ratio in self.layer_ratios

    def problems(self) -> Iterator[str]:
        if self.is_compressed:
            yield from _size_problems(self)
            yield from _pair_problems(self)
        elif any(self.compress_ratios):
            yield "compress_ratios needs attention_type=compressed, which decoder_block=deepseek4 sets."

    def needs(self) -> Needs:
        yield "attention_type=compressed", self.is_compressed, "compress_ratios o_groups o_lora_rank"
        compresses = self.is_compressed and any(self.layer_ratios)
        yield "compress_ratios above 0", compresses, "sparse_compress_ratio compressed_rope_max_timescale"
        indexer = "indexer_n_heads indexer_head_dim indexer_topk indexer_loss_scaling_factor"
        yield "sparse_compress_ratio in compress_ratios", self.has_compressed_indexer or not self.is_compressed, indexer
        yield "another attention_type", not self.is_compressed, "attention fold_query_scale"


def _size_problems(config: CompressedKeys) -> Iterator[str]:
    needed = ("compress_ratios", "q_lora_rank", "qk_rope_head_dim", "o_groups", "o_lora_rank")
    if missing := [key for key in needed if not getattr(config, key)]:
        yield f"attention_type=compressed needs {', '.join(missing)}. See the preset deepseek4-tiny."
    elif config.num_query_heads * config.head_dim % config.o_groups:
        yield (
            f"o_groups={config.o_groups} must divide base_num_query_heads x head_dim. "
            f"Use one of {divisors(config.num_query_heads)}."
        )
    if len(heavy := sorted({*config.layer_ratios} - {0, config.sparse_compress_ratio})) > 1:
        yield (
            f"compress_ratios has {heavy[0]} and {heavy[1]}. Besides 0 and sparse_compress_ratio="
            f"{config.sparse_compress_ratio}, it can have one ratio."
        )
    for key in ("head_dim", "indexer_head_dim")[: 1 + config.has_compressed_indexer]:
        if config.qk_rope_head_dim > getattr(config, key):
            yield f"qk_rope_head_dim={config.qk_rope_head_dim} must not exceed {key}={getattr(config, key)}."


def _pair_problems(config: CompressedKeys) -> Iterator[str]:
    """Yields the features that compressed attention cannot have. A whole config has the keys of all of them."""
    for key in filter(lambda key: getattr(config, key, None), NOT_COMPRESSED):
        yield f"attention_type=compressed cannot have {key}. Turn that off."
    fixed = {"base_num_kv_heads": 1, "rope_pair_layout": "neighbours", "partial_rotary_factor": 1}
    for key, value in (fixed | {"parametrization": "standard"}).items():
        if getattr(config, key, value) != value:
            yield f"attention_type=compressed cannot have {key}={getattr(config, key)}. Set it to {value}."
    if config.has_compressed_indexer and not config.use_indexer:
        yield f"A layer with the ratio {config.sparse_compress_ratio} in compress_ratios needs use_indexer=true."
    if config.rope_type == "nope" or config.nope_layer_interval > 0:
        yield "attention_type=compressed needs RoPE in every layer. Change rope_type or nope_layer_interval."


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    dim: int
    top_k: int  # In entries.


@dataclass(frozen=True)
class CompressedSpec:
    """The settings of compressed attention in one layer."""

    window: int
    ratio: int  # The tokens of a block. With 0, the layer has only its window.
    rope: RopeSpec  # It turns the end of a head.
    scale: float  # Of the logits.
    query_rank: int
    out_groups: int
    out_rank: int  # Of each group.
    indexer: IndexerSpec | None  # With an indexer, each entry also overlaps the block before its own.

    @property
    def kind(self) -> str:
        if self.indexer:
            return SPARSE
        return HEAVY if self.ratio else SLIDING


def compressed_of(config: CompressedKeys, number: int) -> CompressedSpec:
    ratio = config.layer_ratios[number]
    indexer = IndexerSpec(config.indexer_n_heads, config.indexer_head_dim, config.indexer_topk)
    return CompressedSpec(
        window=config.sliding_window_size,
        ratio=ratio,
        rope=rope_of(config, compressed=ratio > 0),
        scale=config.attention_scale,
        query_rank=config.q_lora_rank,
        out_groups=config.o_groups,
        out_rank=config.o_lora_rank,
        indexer=indexer if ratio == config.sparse_compress_ratio else None,
    )


def rope_of(config: CompressedKeys, compressed: bool) -> RopeSpec:
    """Returns the RoPE of layers with or without compressed entries. It is scaled as in G and in L layers."""
    rope = attention_of(config, "G" if compressed else "L", 0).rope
    assert rope
    theta = config.compressed_rope_max_timescale if compressed else rope.theta
    return replace(rope, theta=theta, dim=config.qk_rope_head_dim)
