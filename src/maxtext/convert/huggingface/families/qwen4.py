"""The mapping for the text model of Qwen3.8-Flash-Next, which transformers calls Qwen4Exp."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from maxtext.convert.huggingface.families.gated_delta import QWEN3_5_MOE, gated_queries
from maxtext.convert.huggingface.families.mapping import (
    Fields,
    Joined,
    Keys,
    Link,
    choose,
    if_there,
    same,
)
from maxtext.errors import InputError
from maxtext.layers.ngram.keys import NgramSpec

_ATTENTION = "block_sparse_attention"
_INDEXER = {
    "indexer_n_heads": "index_n_heads",
    "indexer_kv_heads": "index_kv_heads",
    "indexer_head_dim": "index_head_dim",
    "indexer_compress_ratio": "index_select_block_size",
    "indexer_budget": "index_select_budget",
}
# The published file says full_attention for the layers that have an indexer.
_LAYER_TYPES = {"indexed_attention": "full_attention"} | {kind: kind for kind in ("full_attention", "linear_attention")}


def _read_hybrid(fields: Fields) -> Keys:
    """Returns the keys that this class shares with Qwen3.5, and those of the indexer of every attention layer."""
    kinds = [choose("layer_types", kind, _LAYER_TYPES) for kind in fields.get("layer_types") or ()]
    keys = replace(QWEN3_5_MOE, defaults={}).read(fields | {"layer_types": kinds})
    if "G" not in keys["attention_pattern"][: fields["num_hidden_layers"]]:
        return keys | {"index_select_budget": 0}
    if lacking := [name for name in _INDEXER if not fields.get(name)]:
        raise InputError(f"indexed_attention layers need {', '.join(lacking)}.")
    return keys | {key: fields[name] for name, key in _INDEXER.items()}


def _write_hybrid(config: Any, spec: Any) -> Fields:
    fields = QWEN3_5_MOE.write(config, spec)
    del fields["intermediate_size"]
    if "full_attention" not in fields["layer_types"]:
        return fields
    budget = config.index_select_budget or config.index_select_block_size  # The class always has an indexer.
    return fields | {name: getattr(config, key) for name, key in _INDEXER.items()} | {"indexer_budget": budget}


def _read_streams(fields: Fields) -> Keys:
    if fields["hc_count"] < 2:
        raise InputError(f"hc_count={fields['hc_count']} must be at least 2.")
    return {"hc_count": fields["hc_count"]}


def _read_ngram_layers(fields: Fields) -> Keys:
    """Returns the layers that have n-grams, which the class counts from 1, and the token that ends an n-gram."""
    if not (numbers := sorted(set(fields.get("ple_layer_ids") or ()))):
        return {"use_ple_layer": False}
    pattern = _read_hybrid(fields)["attention_pattern"]
    if any(not 0 < n <= fields["num_hidden_layers"] or pattern[(n - 1) % len(pattern)] != "K" for n in numbers):
        raise InputError(f"ple_layer_ids={numbers} must name linear_attention layers, counted from 1.")
    ends = fields.get("eos_token_id")
    if (eos := next(iter(ends), None) if isinstance(ends, list) else ends) is None:
        raise InputError("ple_layer_ids needs an eos_token_id.")
    return {"use_ple_layer": True, "ple_layer_id": [n - 1 for n in numbers], "ple_eos_token_id": eos}


def _write_ngram_layers(config: Any, spec: Any) -> Fields:
    numbers = [number + 1 for number in config.ngram_layers if config.layer_pattern[number] == "K"]
    return {"ple_layer_ids": numbers, "eos_token_id": config.ngram_eos}


_NGRAMS = if_there(
    lambda spec: spec.find_all(NgramSpec),
    Link(_read_ngram_layers, _write_ngram_layers),
    same(
        "ple_embed_dim",
        "ple_embed_dim",
        lambda fields: fields["hidden_size"],
        lambda config, spec: spec.find_all(NgramSpec)[0].width,
    ),
    same("ple_conv_kernel_size", "ple_conv_kernel_size", 4),
    same("seed", "ple_seed", 1234),
    same("ngram_size", "ngram_size", 3),
    same("heads_per_ngram", "heads_per_ngram", 8),
    same("ngram_vocab_size_base", "ngram_vocab_size_base", 20_000_000),
    same("make_ngram_vocab_size_divisible_by", "make_ngram_vocab_size_divisible_by", 128),
    same("split_ngram_parts", "split_ngram_parts"),
)


def _hash_constants(spec: Any) -> dict[str, Sequence[int]]:
    return {
        f"model.layers.{number}.ple.ple_embedding.{name}": values
        for number, layer in enumerate(spec.layers)
        if (ngram := layer.find(NgramSpec))
        for name, values in (
            ("layer_multipliers", ngram.multipliers),
            ("ngram_heads_vocab_sizes", ngram.head_rows),
            ("ngram_heads_offsets", ngram.offsets),
        )
    }


def _joined(spec: Any) -> list[Joined]:
    indexer = tuple(f"{_ATTENTION}.indexer.{name}.kernel" for name in ("query", "key"))
    own = [*gated_queries(spec, _ATTENTION), Joined("self_attn.indexer.index_qk_proj.weight", indexer)]
    return [*QWEN3_5_MOE.joined(spec), *own]


_GATES = {
    "norm.scale": "hc_norm",
    "read_down.kernel": "input_mix_weight_down",
    "read_up.kernel": "input_mix_weight_up",
    "write.kernel": "block_inject_weight",
}
_MODULES = {
    ("residual", "model.hyper_connection_mixer"): _GATES,
    ("mixer_gated_residual", "attn_hyper_connection"): _GATES,
    ("feed_forward_gated_residual", "mlp_hyper_connection"): _GATES,
    (_ATTENTION, "self_attn"): {
        **{f"{name}.kernel": f"{name[0]}_proj" for name in ("key", "value", "out")},
        **{f"{name}_norm.scale": f"{name[0]}_norm" for name in ("query", "key")},
        **{f"indexer.{name}_norm.scale": f"indexer.{name[0]}_layernorm" for name in ("query", "key")},
    },
    ("ngram", "ple"): {
        "table": "ple_embedding.ngram_embedding",
        "conv": "conv1d",
        **{f"{name}.kernel": f"{name}_proj" for name in ("key", "value")},
        **{f"{name}_norm.scale": f"norm_{name}" for name in ("query", "key", "conv")},
    },
}
_WEIGHTS = {
    f"{stack}.{weight}": f"{module}.{tensor}.weight"
    for (stack, module), tensors in _MODULES.items()
    for weight, tensor in tensors.items()
} | {f"{_ATTENTION}.{name}.bias": f"self_attn.{name[0]}_proj.bias" for name in ("key", "value", "out")}

FAMILY = replace(
    QWEN3_5_MOE,
    class_name="Qwen4Exp",
    fixed={"decoder_block": "qwen3_8_flash_next"},
    links=(
        Link(_read_hybrid, _write_hybrid),
        same("norm_topk_prob", "norm_topk_prob", True),
        same("output_gate_type", "gdn_output_gate_activation", "silu"),
        Link(_read_streams, lambda config, spec: {"hc_count": max(config.hc_count, 2)}),
        same("hc_lowrank", "hc_lowrank", 320),
        *_NGRAMS,
    ),
    defaults=QWEN3_5_MOE.defaults | {"partial_rotary_factor": 1.0, "hc_count": 4, "split_ngram_parts": 512},
    weights=_WEIGHTS,
    joined=_joined,
    constants=_hash_constants,
    row_parts={"ngram.table": "split_ngram_parts"},
    left_out={r"mtp\.": "for multi-token prediction"},
    offered=lambda spec: bool(spec.gated_residual),
    mtp="",
)
