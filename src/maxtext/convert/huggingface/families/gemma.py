"""The mappings for Gemma 2, and for the text models of Gemma 3 and 4."""

from typing import Any

from maxtext.convert.huggingface.families.links import (
    ATTENTION_BIAS,
    SIZES,
    activation,
    every,
    layers,
    read_windows,
    windows,
)
from maxtext.convert.huggingface.families.mapping import Family, Fields, Keys, Link, same
from maxtext.convert.huggingface.families.ropes import rope
from maxtext.errors import InputError

_FIXED = {"scale_embedding": True, "use_post_attn_norm": True, "use_post_ffw_norm": True}
_DEFAULTS: Fields = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}
_DEFAULTS |= {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096}
_WINDOWS = windows("layer_types", "sliding_window", unused=4096)
_LINKS = (
    *SIZES,
    activation("hidden_activation"),
    _WINDOWS,
    *ATTENTION_BIAS,
    same("final_logit_softcapping", "final_logits_soft_cap", 0.0, lambda config, spec: spec.logits_cap),
)
# The classes take a whole number. The query weights take what is left.
_SCALAR = same(
    "query_pre_attn_scalar",
    "query_pre_attn_scalar",
    None,
    lambda config, spec: max(round(config.query_pre_attn_scalar or spec.head_dim), 1),
)

GEMMA2 = Family(
    "Gemma2",
    _FIXED | {"decoder_block": "gemma2", "norm_gain_offset": 1.0},
    (
        *_LINKS,
        rope(),
        _SCALAR,
        same("attn_logit_softcapping", "attn_logits_soft_cap", 0.0, lambda config, spec: spec.attention_cap),
    ),
    defaults=_DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "pattern": "LG"},
    refused=("use_bidirectional_attention",),
    heads_divide_width=True,
)
# Its attention never reads attn_logit_softcapping. Published files leave out the sizes that are the defaults.
GEMMA3 = Family(
    "Gemma3",
    _FIXED | {"decoder_block": "gemma3", "norm_gain_offset": 1.0},
    (*_LINKS, rope("by layer"), _SCALAR),
    defaults=_DEFAULTS
    | {"vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
    | {"rope_theta": 1e6, "rope_local_base_freq": 10_000, "pattern": every("sliding_window_pattern", 6)},
    refused=("use_bidirectional_attention",),
    heads_divide_width=True,
)


def _read_layers(fields: Fields) -> Keys:
    """Returns Gemma 4's attention pattern and the head sizes of its global layers.

    The class makes its last layer global, whatever the file says.
    """
    if fields.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise InputError(f"use_bidirectional_attention={fields['use_bidirectional_attention']} is not supported.")
    given = read_windows(fields)["attention_pattern"]
    pattern = "".join(given[number % len(given)] for number in layers(fields)[:-1]) + "G"
    global_heads = {"head_dim": fields.get("global_head_dim", 512)}
    if fields.get("attention_k_eq_v") and fields.get("num_global_key_value_heads"):
        global_heads["num_key_value_heads"] = fields["num_global_key_value_heads"]
    if "per_layer_config" in fields:
        listed = {int(number): sizes for number, sizes in (fields["per_layer_config"] or {}).items() if sizes}
        global_heads = listed.get(len(pattern) - 1, {})
        wanted = {number: global_heads for number, letter in enumerate(pattern) if letter == "G" and global_heads}
        if listed != wanted or global_heads.keys() - {"head_dim", "num_key_value_heads"}:
            raise InputError("per_layer_config can only give all full layers one head_dim and num_key_value_heads.")
    sizes = {
        "global_head_dim": global_heads.get("head_dim", 0),
        "global_num_kv_heads": global_heads.get("num_key_value_heads", 0),
    }
    return {"attention_pattern": pattern, **sizes}


def _write_layers(config: Any, spec: Any) -> Fields:
    global_heads = {"head_dim": config.global_head_dim or spec.head_dim}
    global_heads["num_key_value_heads"] = config.global_num_kv_heads or spec.kv_heads
    listed = {str(number): global_heads for number, letter in enumerate(config.layer_pattern) if letter == "G"}
    return {"per_layer_config": listed}


def _read_experts(fields: Fields) -> Keys:
    if not fields.get("enable_moe_block"):
        return {"num_experts": 1}
    sizes = {"num_experts_per_tok": fields["top_k_experts"], "base_moe_mlp_dim": fields["moe_intermediate_size"]}
    return {"num_experts": fields["num_experts"], "shared_experts": 1, **sizes}


def _write_experts(config: Any, spec: Any) -> Fields:
    if not (moe := spec.moe):
        return {"enable_moe_block": False}
    sizes = {"num_experts": moe.experts, "top_k_experts": moe.top_k, "moe_intermediate_size": moe.mlp_dim}
    return {"enable_moe_block": True, **sizes}


def _per_layer_vocab_size(config: Any, spec: Any) -> int:
    return config.vocab_size_per_layer_input or config.vocab_size


_THETAS: Fields = {"sliding_attention": {"rope_theta": 10_000}}
_THETAS["full_attention"] = {"rope_theta": 1_000_000, "rope_type": "proportional", "partial_rotary_factor": 0.25}
GEMMA4 = Family(
    "Gemma4",
    _FIXED | {"decoder_block": "gemma4", "query_pre_attn_scalar": 1},
    (
        *_LINKS,
        rope(proportional=True),
        same("attention_k_eq_v", "share_kv_projections", False),
        Link(_read_layers, _write_layers),
        Link(_read_experts, _write_experts),
        same("hidden_size_per_layer_input", "hidden_size_per_layer_input", 0),
        same("vocab_size_per_layer_input", "vocab_size_per_layer_input", 262_144, _per_layer_vocab_size),
        same("num_kv_shared_layers", "num_kv_shared_layers", 0),
        same("use_double_wide_mlp", "use_double_wide_mlp", False),
    ),
    defaults=_DEFAULTS
    | {"sliding_window": 512, "pattern": "LLLLLG", "rope_parameters": _THETAS, "hidden_size_per_layer_input": 256},
    tensors={"experts.": "mlp.experts.", "router.proj.": "mlp.gate.", "mlp.": "mlp.shared_expert."},
    fused="rows",
    routed=None,
    weights={
        "per_layer_embedding.table": "model.embed_tokens_per_layer.weight",
        "per_layer_embedding.projection.kernel": "model.per_layer_model_projection.weight",
        "per_layer_embedding.norm.scale": "model.per_layer_projection_norm.weight",
        "per_layer_embedding.gate.kernel": "per_layer_input_gate.weight",
        "per_layer_embedding.out.kernel": "per_layer_projection.weight",
        "per_layer_embedding.out_norm.scale": "post_per_layer_input_norm.weight",
    },
)
