"""The mappings for the hybrids of Gated DeltaNet and attention: Qwen3-Next, Qwen3.5's text models and OLMo Hybrid."""

from dataclasses import replace
from typing import Any

from maxtext.convert.huggingface.families.links import (
    ATTENTION_BIAS,
    ONLY_SILU,
    SIZES,
    dense_layers,
    every,
    experts,
    windows,
)
from maxtext.convert.huggingface.families.mapping import Family, Fields, Joined, Keys, Link, only_written, same
from maxtext.convert.huggingface.families.ropes import rope
from maxtext.errors import InputError


def _olmo_key_dim(fields: Fields) -> int:
    heads = fields.get("linear_num_key_heads") or fields["num_attention_heads"]
    return fields.get("linear_key_head_dim") or int(0.75 * fields["hidden_size"] / heads)


_BY_LAYER = windows("layer_types", letters="GK")
_LINKS = (
    *SIZES,
    ONLY_SILU,
    *ATTENTION_BIAS,
    _BY_LAYER,
    same("linear_num_key_heads", "gdn_num_key_heads", lambda fields: fields["num_attention_heads"]),
    same("linear_num_value_heads", "gdn_num_value_heads", lambda fields: fields["num_attention_heads"]),
    same("linear_key_head_dim", "gdn_key_head_dim", _olmo_key_dim),
    same("linear_value_head_dim", "gdn_value_head_dim", lambda fields: 2 * _olmo_key_dim(fields)),
    same("linear_conv_kernel_dim", "gdn_conv_kernel_dim", 4),
)


def _joined_delta_tensor(tensor: str, weights: str, groups: int = 1) -> Joined:
    return Joined(f"linear_attn.{tensor}.weight", tuple(f"gated_delta.{name}" for name in weights.split()), groups)


def gated_queries(spec: Any, stack: str = "attention") -> list[Joined]:
    """Returns the tensors in which Qwen's hybrids join each head's query with its gate."""
    return [
        Joined(f"self_attn.q_proj.{theirs}", (f"{stack}.query.{ours}", f"{stack}.gate.{ours}"), spec.query_heads)
        for ours, theirs in (("kernel", "weight"), ("bias", "bias"))
    ]


def _qwen_joined(spec: Any) -> list[Joined]:
    """Returns the tensors that all of Qwen's hybrids join: the gated queries, and the three convolutions."""
    return [*gated_queries(spec), _joined_delta_tensor("conv1d", "query_conv key_conv value_conv")]


def _qwen3_next_joined(spec: Any) -> list[Joined]:
    """Returns Qwen3-Next's joined tensors, whose input projections are grouped by key head."""
    groups = spec.delta.key_heads if spec.delta else 1
    wide = _joined_delta_tensor("in_proj_qkvz", "query.kernel key.kernel value.kernel gate.kernel", groups)
    return [*_qwen_joined(spec), wide, _joined_delta_tensor("in_proj_ba", "beta.kernel decay.kernel", groups)]


_FLAT_ROPE = rope("flat", partial=True)


def _write_mrope(config: Any, spec: Any) -> Fields:
    """Returns Qwen3.5's RoPE fields, which partition the frequencies among time, height and width.

    For text, all three are the token's position.
    """
    if not (fields := _FLAT_ROPE.write(config, spec)):
        return {}
    share = fields["partial_rotary_factor"]
    sections = [len(range(axis, int(spec.head_dim * share) // 2, 3)) for axis in range(3)]
    own = {"mrope_section": sections, "mrope_interleaved": True, "partial_rotary_factor": share}
    return {name: fields[name] | own for name in ("rope_parameters", "rope_scaling") if name in fields}


_QWEN = (
    *_LINKS,
    rope(partial=True),
    Link(lambda fields: {"attention_gate_bias": bool(fields.get("attention_bias"))}, lambda config, spec: {}),
)
_QWEN_EXPERTS = (
    *experts("num_experts", "moe_intermediate_size"),
    same("shared_expert_intermediate_size", "base_shared_mlp_dim", 512, lambda config, spec: spec.moe.shared_dim or 1),
)
QWEN3_5 = Family(
    "Qwen3_5",
    {"decoder_block": "qwen3_5"},
    (*_QWEN, only_written(_write_mrope)),
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25, "pattern": every("full_attention_interval", 4, "K")}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_key_value_heads": 4},
    tensors={
        "linear_attn.norm.": "linear_attn.o_norm.",
        "linear_attn.out_proj": "linear_attn.o_proj",
        "linear_attn.in_proj_a": "linear_attn.a_proj",
        "linear_attn.in_proj_b": "linear_attn.b_proj",
        "linear_attn.in_proj_z": "linear_attn.g_proj",
    },
    joined=lambda spec: [
        *_qwen_joined(spec),
        _joined_delta_tensor("in_proj_qkv", "query.kernel key.kernel value.kernel"),
    ],
    mtp="module",
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    class_name="Qwen3_5Moe",
    links=(*QWEN3_5.links, *_QWEN_EXPERTS),
    defaults=QWEN3_5.defaults | {"intermediate_size": 1, "num_key_value_heads": 2},  # No layer is dense.
    routed=True,
    own_tokenizer="Qwen3_5Tokenizer",
)
QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    class_name="Qwen3Next",
    fixed={"decoder_block": "qwen3_next"},
    links=(*_QWEN, *_QWEN_EXPERTS, dense_layers("mlp_only_layers"), same("norm_topk_prob", "norm_topk_prob", True)),
    defaults=QWEN3_5_MOE.defaults | {"intermediate_size": 5632},
    joined=_qwen3_next_joined,
    own_tokenizer="",
)

_ROPE = rope("flat")


def _read_olmo(fields: Fields) -> Keys:
    """Returns OLMo Hybrid's RoPE and time step keys. A null rope_theta, as in the published model, turns RoPE off."""
    if set(_BY_LAYER.read(fields)["attention_pattern"]) != set("GK"):
        raise InputError("layer_types must have both linear_attention and full_attention, and nothing else.")
    has_rope = (fields.get("rope_parameters") or {}).get("rope_theta", fields.get("rope_theta", 1)) is not None
    steps = [fields.get("linear_dt_min", 0.001), fields.get("linear_dt_max", 0.1)]
    return (_ROPE.read(fields) if has_rope else {"rope_type": "nope"}) | {"gdn_initial_steps": steps}


def _olmo_pattern(fields: Fields) -> str:
    return "K" * (min(fields["num_hidden_layers"], 4) - 1) + "G"


OLMO_HYBRID = Family(
    "OlmoHybrid",
    {"decoder_block": "olmo_hybrid"},
    (
        *_LINKS,
        same("linear_allow_neg_eigval", "gdn_allow_negative_eigenvalues", True),
        Link(_read_olmo, lambda config, spec: _ROPE.write(config, spec) or {"rope_parameters": {"rope_theta": None}}),
    ),
    defaults={"pattern": _olmo_pattern},
    tensors={"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
)
