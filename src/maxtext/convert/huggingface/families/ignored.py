"""Finds the fields of an export that vLLM or llama.cpp ignores, as it builds in the publisher's choice instead."""

import math
from collections.abc import Iterator

from maxtext.convert.huggingface.families.mapping import Fields

# llama.cpp gives full attention to every nth layer, and a window to the others.
_PERIODS = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6, "olmo3": 4, "afmoe": 4}
_WITHOUT_WINDOWS = ("mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "smollm3")
_NORMALIZED_TOP_K = {"qwen3_moe": True, "qwen3_next": True, "olmoe": False}
_LLAMA4_CHUNK = 8192
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}  # By which llama.cpp knows the one size with another scalar.


def by_server(fields: Fields) -> dict[str, list[str]]:
    """Returns, for each server that would compute another model without an error, the fields that it ignores."""
    both = list(_by_both(fields))
    found = {"vLLM": [*both, *_by_vllm(fields)], "llama.cpp": [*both, *_by_llama_cpp(fields)]}
    return {server: names for server, names in found.items() if names}


def _by_both(fields: Fields) -> Iterator[str]:
    if fields.get("rope_interleave") is False:
        yield "rope_interleave"
    if fields.get("clip_qkv"):
        yield "clip_qkv"


def _by_vllm(fields: Fields) -> Iterator[str]:
    if fields["model_type"] == "olmoe" and fields["norm_topk_prob"]:
        yield "norm_topk_prob"
    if fields["model_type"] == "gpt_oss" and _has_other_windows(fields):
        yield "layer_types"


def _by_llama_cpp(fields: Fields) -> Iterator[str]:
    kind, count = fields["model_type"], fields["num_hidden_layers"]
    scaling = fields.get("rope_scaling") or {}
    if scaling.get("rope_type") == "yarn":
        if scaling.get("mscale_all_dim") == 0:
            yield "mscale_all_dim"
        usual = 1 if "mscale_all_dim" in scaling else 1 + 0.1 * math.log(scaling["factor"])
        if not math.isclose(scaling["attention_factor"], usual, rel_tol=1e-6):
            yield "attention_factor"
    if kind in _WITHOUT_WINDOWS and 0 < (fields.get("sliding_window") or 0) < fields["max_position_embeddings"]:
        yield "sliding_window"
    if kind in _PERIODS and _has_other_windows(fields):
        yield "layer_types"
    if "no_rope_layers" in fields and [not flag for flag in fields["no_rope_layers"]] != _every_nth(4, count):
        yield "no_rope_layers"
    if "chunked_attention" in fields.get("layer_types", ()) and fields["attention_chunk_size"] != _LLAMA4_CHUNK:
        yield "attention_chunk_size"
    if kind in _NORMALIZED_TOP_K and fields["norm_topk_prob"] != _NORMALIZED_TOP_K[kind]:
        yield "norm_topk_prob"
    if kind in _GEMMA_27B_LAYERS:
        large = count == _GEMMA_27B_LAYERS[kind]
        scalar = fields["hidden_size"] // fields["num_attention_heads"] if large else fields["head_dim"]
        if fields["query_pre_attn_scalar"] != scalar:
            yield "query_pre_attn_scalar"


def _has_other_windows(fields: Fields) -> bool:
    full = [kind == "full_attention" for kind in fields["layer_types"]]
    return full != _every_nth(_PERIODS[fields["model_type"]], len(full))


def _every_nth(period: int, count: int) -> list[bool]:
    return [(number + 1) % period == 0 for number in range(count)]
