"""The mapping for Arcee's AFMoE, the class of Trinity."""

from maxtext.convert.huggingface.families.links import (
    ATTENTION_BIAS,
    SIZES,
    activation,
    every,
    experts,
    layers,
    read_windows,
    windows,
    without_rope,
)
from maxtext.convert.huggingface.families.mapping import Family, Fields, Keys, Link, same
from maxtext.convert.huggingface.families.ropes import rope


def _read_ropes(fields: Fields) -> Keys:
    """Returns the keys that turn RoPE off in the layers without a sliding window."""
    pattern, numbers = read_windows(fields)["attention_pattern"], layers(fields)
    return without_rope([number for number in numbers if pattern[number % len(pattern)] == "G"], len(numbers))


FAMILY = Family(
    "Afmoe",
    {"decoder_block": "afmoe"},
    (
        *SIZES,
        activation(),
        rope(),
        windows("layer_types", "sliding_window", unused=1024),
        *ATTENTION_BIAS,
        *experts("num_experts", "moe_intermediate_size"),
        Link(_read_ropes, lambda config, spec: {}),
        same("num_dense_layers", "first_num_dense_layers", 1),
        same("num_shared_experts", "shared_experts", 2, lambda config, spec: config.shared_experts or 1),
        same("route_scale", "routed_scaling_factor", 1, lambda config, spec: spec.moe.scale),
        same("mup_enabled", "scale_embedding", False),
    ),
    defaults={
        "rms_norm_eps": 1e-5,
        "head_dim": 128,
        "sliding_window": 1024,
        "pattern": every("global_attn_every_n_layers", 4),
    },
    tensors={
        "self_attn.gate_proj": "self_attn.g_proj",
        "pre_mlp_layernorm": "pre_feedforward_layernorm",
        "post_mlp_layernorm": "post_feedforward_layernorm",
        "mlp.expert_bias": "mlp.gate.e_score_correction_bias",
        "mlp.router.gate.": "mlp.gate.",
        "shared_experts.": "shared_expert.",
    },
    routed=True,
)
