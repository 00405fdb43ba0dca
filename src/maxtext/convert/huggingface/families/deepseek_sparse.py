"""The mappings for the classes with DeepSeek sparse attention: DeepSeek V3.2 and GLM-5."""

from dataclasses import replace
from typing import Any

from maxtext.convert.huggingface.families.deepseek import DEEPSEEK_V3
from maxtext.convert.huggingface.families.links import (
    by_layer,
    layers,
    read_mlp_layer_types,
    routed_layers,
    write_mlp_layer_types,
)
from maxtext.convert.huggingface.families.mapping import Fields, Keys, Link, choose, only_written, same
from maxtext.layers.sparse_attention.keys import FULL, SHARED, SparseSpec

_INDEXER_TYPES = {"full": FULL, "shared": SHARED}
_MODULES = {
    "query_down": "q_a_proj",
    "query_rank_norm": "q_a_layernorm",
    "query_up": "q_b_proj",
    "key_value_down": "kv_a_proj_with_mqa",
    "key_value_norm": "kv_a_layernorm",
    "key_value_up": "kv_b_proj",
    "out": "o_proj",
    "indexer.query": "indexer.wq_b",
    "indexer.key": "indexer.wk",
    "indexer.weights": "indexer.weights_proj",
}
_WEIGHTS = {
    f"sparse_attention.{ours}.{array}": f"self_attn.{theirs}.{tensor}"
    for ours, theirs in _MODULES.items()
    for array, tensor in {"kernel": "weight", "scale": "weight", "bias": "bias"}.items()
} | {
    "sparse_attention.indexer.key_gain": "self_attn.indexer.k_norm.weight",
    "sparse_attention.indexer.key_bias": "self_attn.indexer.k_norm.bias",
}


def _read_routed_layers(fields: Fields) -> Keys:
    """Returns the keys for the layers with experts, where mlp_layer_types overrides first_k_dense_replace."""
    if not fields.get("mlp_layer_types"):
        return {}
    kinds = read_mlp_layer_types(fields)
    return routed_layers("mlp_layer_types", [number for number, routed in enumerate(kinds) if routed], len(kinds))


def _read_sharing(fields: Fields) -> Keys:
    """Returns the keys for the layers that reuse a choice, from the first of the class's three ways to list them."""
    if name := next((name for name in ("indexer_types", "index_topk_pattern") if fields.get(name) is not None), None):
        known = {FULL: FULL, SHARED: SHARED} if isinstance(fields[name], str) else _INDEXER_TYPES
        pattern = "".join(choose(name, kind, known) for kind in by_layer(fields, name))
    else:
        period, offset = max(fields.get("index_topk_freq", 1), 1), fields.get("index_skip_topk_offset", 2)
        pattern = "".join(SHARED if max(number + 1 - offset, 0) % period else FULL for number in layers(fields))
    return {"use_index_share": SHARED in pattern} | ({"index_share_pattern": pattern} if SHARED in pattern else {})


def _write_sharing(config: Any, spec: Any) -> Fields:
    types = {letter: name for name, letter in _INDEXER_TYPES.items()}
    return {"indexer_types": [types[letter] for letter in config.indexer_pattern], "indexer_rope_interleave": True}


DEEPSEEK_V32 = replace(
    DEEPSEEK_V3,
    class_name="DeepseekV32",
    # Neither class reads rope_interleave or indexer_rope_interleave.
    fixed=DEEPSEEK_V3.fixed | {"use_indexer": True, "rope_pair_layout": "neighbours", "indexer_rope_interleave": False},
    links=(
        *DEEPSEEK_V3.links,
        Link(_read_routed_layers, write_mlp_layer_types),
        same("index_n_heads", "indexer_n_heads"),
        same("index_head_dim", "indexer_head_dim"),
        same("index_topk", "indexer_topk"),
        only_written(lambda config, spec: {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}),  # Servers need them.
    ),
    defaults=DEEPSEEK_V3.defaults | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048},
    weights=_WEIGHTS,
    offered=lambda spec: bool(spec.find_all(SparseSpec)),
)
GLM_MOE_DSA = replace(
    DEEPSEEK_V32,
    class_name="GlmMoeDsa",
    fixed=DEEPSEEK_V32.fixed | {"decoder_block": "glm5", "indexer_rope_interleave": True},
    links=(*DEEPSEEK_V32.links, Link(_read_sharing, _write_sharing)),
    defaults=DEEPSEEK_V32.defaults
    | {"index_n_heads": 32, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5},
)
