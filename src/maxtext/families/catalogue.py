"""A mapping for each Hugging Face class, by its model_type. Export tries them in this order."""

from maxtext.families import olmoe3
from maxtext.families.links import SIZES, activation, dense_layers, experts, rope, windows
from maxtext.families.mapping import Family, same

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
    "attention_bias",
    "mlp_bias",
    "attention_dropout",
    "quantization_config",
    "rope_interleaved",
    "use_bidirectional_attention",
    "router_jitter_noise",
    "latent_moe_bias",
    "latent_moe_up_proj_input_norm",
    "original_num_experts_per_tok",
)
_LLAMA = (*SIZES, activation(), rope())
_NORMS_AFTER = {"use_post_attn_norm": True, "use_post_ffw_norm": True}
_OLMO = {"decoder_block": "olmo3", "use_qk_norm": True, "use_pre_norm": False, **_NORMS_AFTER}
_BY_LAYER = windows("layer_types", "sliding_window", unused=4096)

FAMILIES = {
    "llama": Family("Llama", {"decoder_block": "llama2"}, (*_LLAMA, windows()), heads_divide_width=True),
    "mistral": Family(
        "Mistral",
        {"decoder_block": "mistral"},
        (*_LLAMA, windows("sliding_window")),
        defaults={"sliding_window": 4096, "num_key_value_heads": 8, "pattern": "L"},
    ),
    "qwen3": Family(
        "Qwen3",
        {"decoder_block": "qwen3", "use_qk_norm": True},
        (*_LLAMA, windows("layer_types", "sliding_window", "use_sliding_window")),
        defaults={"head_dim": 128, "num_key_value_heads": 32},
    ),
    "gemma2": Family(
        "Gemma2",
        {"decoder_block": "gemma2", "scale_embedding": True, "norm_gain_offset": 1.0, **_NORMS_AFTER},
        (
            *(*SIZES, activation("hidden_activation"), rope(), _BY_LAYER),
            # The class takes a whole number. The query weights take what is left.
            same(
                "query_pre_attn_scalar",
                "query_pre_attn_scalar",
                None,
                lambda config, spec: max(round(config.query_pre_attn_scalar or spec.head_dim), 1),
            ),
            same("attn_logit_softcapping", "attn_logits_soft_cap", 0.0, lambda config, spec: spec.attention_cap),
            same("final_logit_softcapping", "final_logits_soft_cap", 0.0, lambda config, spec: spec.logits_cap),
        ),
        defaults={
            "head_dim": 256,
            "num_key_value_heads": 4,
            "hidden_activation": "gelu_pytorch_tanh",
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
            "sliding_window": 4096,
            "pattern": "LG",
        },
        heads_divide_width=True,
    ),
    "olmo2": Family("Olmo2", _OLMO, (*_LLAMA, windows()), defaults={"rms_norm_eps": 1e-5}),
    "olmo3": Family(
        "Olmo3",
        _OLMO,
        (*SIZES, activation(), rope("by layer"), _BY_LAYER),
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 500_000, "sliding_window": 4096, "pattern": "LLLG"},
    ),
    "mixtral": Family(
        "Mixtral",
        {"decoder_block": "mixtral", "norm_topk_prob": True, "first_num_dense_layers": 0},
        (*_LLAMA, windows("sliding_window"), *experts("num_local_experts", "intermediate_size")),
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6, "pattern": "L"},
        tensors={"block_sparse_moe": "mlp", ".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."},
        routed=True,
    ),
    "qwen3_moe": Family(
        "Qwen3Moe",
        {"decoder_block": "qwen3_moe", "use_qk_norm": True},
        (
            *(*_LLAMA, windows("sliding_window", "use_sliding_window", "max_window_layers")),
            *(*experts("num_experts", "moe_intermediate_size"), dense_layers("mlp_only_layers")),
            same("norm_topk_prob", "norm_topk_prob", False),
        ),
        defaults={"max_window_layers": 0},
        routed=True,
    ),
    "olmo3moe": olmoe3.FAMILY,
}
