"""A mapping for each Hugging Face class, by its model_type. Export tries them in this order."""

from maxtext.convert.huggingface.families import (
    afmoe,
    deepseek,
    deepseek_sparse,
    deepseek_v4,
    gated_delta,
    gemma,
    glm4_moe_lite,
    gpt_oss,
    granite_hybrid,
    llama4,
    minimax_m2,
    ministral3,
    nemotron_h,
    olmoe3,
    phi3,
    qwen4,
)
from maxtext.convert.huggingface.families.links import (
    ATTENTION_BIAS,
    GRANITE_MULTIPLIERS,
    MLP_BIAS,
    ROPE_FLAGS,
    SIZES,
    activation,
    dense_layers,
    experts,
    grouped_routing,
    read_rope_flags,
    windows,
)
from maxtext.convert.huggingface.families.mapping import Family, Fields, Keys, Link, same
from maxtext.convert.huggingface.families.ropes import rope
from maxtext.layers.attention.keys import AttentionSpec

# Our keys as they are in a class that has no field for them.
NEUTRAL = {
    "normalize_embedding_logits": False,
    "fold_query_scale": False,
    "query_pre_attn_scalar": None,
    "attn_logits_soft_cap": 0.0,
    "final_logits_soft_cap": 0.0,
}
# Fields that no family may have turned on.
UNSUPPORTED = (
    "attention_dropout",
    "rope_interleaved",
    "router_jitter_noise",
    "latent_moe_bias",
    "latent_moe_up_proj_input_norm",
    "original_num_experts_per_tok",
)
_UNBIASED = (*SIZES, activation(), rope())
_LLAMA = (*_UNBIASED, *ATTENTION_BIAS)
_BIASES = ("attention_bias", "mlp_bias")
_QWEN_WINDOWS = windows("layer_types", "sliding_window", "use_sliding_window")
_NORMS_AFTER = {"use_post_attn_norm": True, "use_post_ffw_norm": True}
_OLMO = {"decoder_block": "olmo3", "use_qk_norm": True, "use_pre_norm": False, **_NORMS_AFTER}
_BY_LAYER = windows("layer_types", "sliding_window", unused=4096)


def _read_smollm3_windows(fields: Fields) -> Keys:
    """Returns the attention pattern. Unless layer_types says otherwise, only layers without RoPE have a window."""
    slides = fields.get("use_sliding_window") and fields.get("sliding_window")
    types = ["sliding_attention" if slides and not flag else "full_attention" for flag in read_rope_flags(fields)]
    return _QWEN_WINDOWS.read(fields | {"layer_types": fields.get("layer_types") or types})


FAMILIES = {
    "llama": Family("Llama", {"decoder_block": "llama2"}, (*_LLAMA, *MLP_BIAS, windows()), heads_divide_width=True),
    "mistral": Family(
        "Mistral",
        {"decoder_block": "mistral"},
        (*_UNBIASED, windows("sliding_window")),
        defaults={"sliding_window": 4096, "num_key_value_heads": 8, "pattern": "L"},
        refused=_BIASES,
    ),
    "qwen3": Family(
        "Qwen3",
        {"decoder_block": "qwen3", "use_qk_norm": True},
        (*_LLAMA, _QWEN_WINDOWS),
        defaults={"head_dim": 128, "num_key_value_heads": 32, "sliding_window": 4096},
    ),
    "gemma2": gemma.GEMMA2,
    "olmo2": Family("Olmo2", _OLMO, (*_LLAMA, windows()), defaults={"rms_norm_eps": 1e-5}),
    "olmo3": Family(
        "Olmo3",
        _OLMO,
        (*SIZES, activation(), rope("by layer"), _BY_LAYER, *ATTENTION_BIAS),
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 500_000, "sliding_window": 4096, "pattern": "LLLG"},
    ),
    "qwen2": Family(
        "Qwen2",
        {"decoder_block": "qwen2", "attention_bias": True},
        (*_UNBIASED, _QWEN_WINDOWS),
        defaults={"sliding_window": 4096, "num_key_value_heads": 32},
        own_tokenizer="Qwen2Tokenizer",
    ),
    "smollm3": Family(
        "SmolLM3",
        {"decoder_block": "smollm3"},
        (*_LLAMA, *MLP_BIAS, ROPE_FLAGS, Link(_read_smollm3_windows, _QWEN_WINDOWS.write)),
        defaults={"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True},
        offered=lambda spec: len({bool(each.rope) for each in spec.find_all(AttentionSpec)}) > 1,
    ),
    "granite": Family(
        "Granite",
        {"decoder_block": "granite"},
        (
            *_LLAMA,
            *MLP_BIAS,
            windows(),
            *GRANITE_MULTIPLIERS,
        ),
    ),
    "phi3": phi3.FAMILY,
    "ministral3": ministral3.FAMILY,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma.GEMMA4,
    "mixtral": Family(
        "Mixtral",
        {"decoder_block": "mixtral", "norm_topk_prob": True, "first_num_dense_layers": 0},
        (*_UNBIASED, windows("sliding_window"), *experts("num_local_experts", "intermediate_size")),
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6, "pattern": "L"},
        tensors={"block_sparse_moe": "mlp", ".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."},
        module_names={".block_sparse_moe.": ".mlp."},
        refused=_BIASES,
        routed=True,
    ),
    "qwen3_moe": Family(
        "Qwen3Moe",
        {"decoder_block": "qwen3_moe", "use_qk_norm": True},
        (
            *_LLAMA,
            windows("sliding_window", "use_sliding_window", "max_window_layers"),
            *experts("num_experts", "moe_intermediate_size"),
            dense_layers("mlp_only_layers"),
            same("norm_topk_prob", "norm_topk_prob", False),
        ),
        defaults={"max_window_layers": 0},
        routed=True,
    ),
    "olmo3moe": olmoe3.FAMILY,
    "olmoe": Family(
        "Olmoe",
        {"decoder_block": "olmoe"},
        (
            *_LLAMA,
            windows(),
            *experts("num_experts", "intermediate_size"),
            same("norm_topk_prob", "norm_topk_prob", False),
            same("clip_qkv", "clip_qkv", 0, lambda config, spec: config.clip_qkv or None),
        ),
        defaults={"rms_norm_eps": 1e-5},
        routed=True,
        heads_fill_width=True,
    ),
    "glm4_moe": Family(
        "Glm4Moe",
        {"decoder_block": "glm4_moe"},
        (
            *SIZES,
            activation(),
            rope(partial=True),
            windows(),
            *ATTENTION_BIAS,
            *experts("n_routed_experts", "moe_intermediate_size"),
            same("use_qk_norm", "use_qk_norm", False),
            same("first_k_dense_replace", "first_num_dense_layers", 1),
            *grouped_routing(),
        ),
        defaults={"rms_norm_eps": 1e-5, "num_key_value_heads": 8, "partial_rotary_factor": 0.5},
        tensors={"shared_experts.": "shared_expert."},
        routed=True,
        mtp="layers",
    ),
    "glm4_moe_lite": glm4_moe_lite.FAMILY,
    "minimax_m2": minimax_m2.FAMILY,
    "afmoe": afmoe.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "llama4_text": llama4.FAMILY,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "deepseek_v32": deepseek_sparse.DEEPSEEK_V32,
    "glm_moe_dsa": deepseek_sparse.GLM_MOE_DSA,
    "kimi_linear": deepseek.KIMI_LINEAR,
    "deepseek_v4": deepseek_v4.FAMILY,
    "qwen3_next": gated_delta.QWEN3_NEXT,
    "qwen3_5_text": gated_delta.QWEN3_5,
    "qwen3_5_moe_text": gated_delta.QWEN3_5_MOE,
    "qwen4_exp_text": qwen4.FAMILY,
    "olmo_hybrid": gated_delta.OLMO_HYBRID,
    "nemotron_h": nemotron_h.FAMILY,
    "granitemoehybrid": granite_hybrid.FAMILY,
}
ALIASES = {"kimi_k2": "deepseek_v3"}  # Publishers' names for one of those classes.
