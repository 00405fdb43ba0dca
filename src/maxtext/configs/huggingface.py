"""Translates a Hugging Face config.json, as transformers 4 or 5 writes it, into our keys."""

from typing import Any

from maxtext.configs import hub
from maxtext.configs.files import Setting, Settings
from maxtext.errors import InputError

_NORMS_AFTER = {"use_post_attn_norm": True, "use_post_ffw_norm": True}
_OLMO = {"decoder_block": "olmo3", "use_qk_norm": True, "use_pre_norm": False, **_NORMS_AFTER}

# For each model_type: the keys that its class fixes, then that class's defaults for fields that a file may leave out.
FAMILIES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "llama": ({"decoder_block": "llama2"}, {}),
    "mistral": ({"decoder_block": "mistral"}, {"sliding_window": 4096, "num_key_value_heads": 8, "pattern": "L"}),
    "qwen3": ({"decoder_block": "qwen3", "use_qk_norm": True}, {"head_dim": 128, "num_key_value_heads": 32}),
    "mixtral": (
        {"decoder_block": "mixtral"},
        {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "norm_topk_prob": True, "pattern": "L"},
    ),
    "qwen3_moe": (
        {"decoder_block": "qwen3_moe", "use_qk_norm": True},
        {"max_window_layers": 0, "norm_topk_prob": False},
    ),
    "olmo3moe": ({"decoder_block": "olmoe3"}, {}),
    "gemma2": (
        {"decoder_block": "gemma2", "scale_embedding": True, "norm_gain_offset": 1.0, **_NORMS_AFTER},
        {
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
    ),
    "olmo2": (_OLMO, {"rms_norm_eps": 1e-5}),
    "olmo3": (_OLMO, {"rms_norm_eps": 1e-5, "rope_theta": 500_000, "sliding_window": 4096, "pattern": "LLLG"}),
}
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "relu": "relu"}
LAYER_TYPES = {"full_attention": "G", "sliding_attention": "L", "linear_attention": "K"}
ROPE_TYPES = {"default": "default", "llama3": "llama3.1", "yarn": "yarn"}
TOKENIZER_FILES = {"sentencepiece": "tokenizer.model", "tiktoken": "tokenizer.tiktoken"}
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


def model_settings(source: str) -> Settings:
    """The architecture of the model at `source`, in Hugging Face's parametrisation, with its tokenizer."""
    path = hub.locate(source, "config.json")
    if path is None:
        raise InputError(f"{source} has no config.json. Give the folder that save_pretrained wrote.")
    name = f"{source.rstrip('/')}/config.json"
    fields = hub.read_json(path)
    try:
        values = translate(fields)
    except KeyError as error:
        raise InputError(f"{name} lacks the field {error}.") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{name} has a field of the wrong type ({error}).") from error
    values |= _tokenizer(source)
    return {key: Setting(value, f"from {name}") for key, value in values.items()}


def _tokenizer(source: str) -> dict[str, Any]:
    """A local folder without a tokenizer.json can have a file of another kind, as some of our exports do."""
    if not source.startswith(hub.PREFIX) and not hub.locate(source, "tokenizer.json"):
        for kind, name in TOKENIZER_FILES.items():
            if path := hub.locate(source, name):
                return {"tokenizer_type": kind, "tokenizer_path": str(path)}
    return {"tokenizer_type": "huggingface", "tokenizer_path": source, "add_bos": None}


def translate(fields: dict[str, Any]) -> dict[str, Any]:
    fixed, defaults = _choose("model_type", fields["model_type"], FAMILIES)
    fields = defaults | fields
    for field in UNSUPPORTED:
        if fields.get(field):
            raise InputError(f"{field}={fields[field]} is not supported.")
    heads = fields["num_attention_heads"]
    activation = fields.get("hidden_activation") or fields.get("hidden_act", "silu")
    return {
        "base_emb_dim": fields["hidden_size"],
        "base_num_decoder_layers": fields["num_hidden_layers"],
        "base_num_query_heads": heads,
        "base_num_kv_heads": fields.get("num_key_value_heads") or heads,
        "head_dim": fields.get("head_dim") or fields["hidden_size"] // heads,
        "base_mlp_dim": fields.get("dense_mlp_intermediate_size") or fields["intermediate_size"],
        "vocab_size": fields["vocab_size"],
        "mlp_activations": [_choose("hidden_act", activation, ACTIVATIONS), "linear"],
        "logits_via_embedding": fields.get("tie_word_embeddings", False),
        "normalize_embedding_logits": False,
        "normalization_layer_epsilon": fields.get("rms_norm_eps", 1e-6),
        "query_pre_attn_scalar": fields.get("query_pre_attn_scalar"),
        "attn_logits_soft_cap": fields.get("attn_logit_softcapping") or 0.0,
        "final_logits_soft_cap": fields.get("final_logit_softcapping") or 0.0,
        "fold_query_scale": False,
        "init_std": fields.get("initializer_range", 0.02),
        **_windows(fields),
        **_rope(fields),
        **(_experts(fields) if "num_experts_per_tok" in fields else {}),
        **(_olmoe3(fields) if fields["model_type"] == "olmo3moe" else {}),
        **fixed,
    }


def _experts(fields: dict[str, Any]) -> dict[str, Any]:
    dense = sorted(fields.get("mlp_only_layers") or fields.get("dense_layers_indices") or [])
    if dense != list(range(len(dense))) or fields.get("decoder_sparse_step", 1) != 1:
        raise InputError("dense layers (mlp_only_layers, decoder_sparse_step) are supported only before routed ones.")
    return {
        "num_experts": fields.get("num_experts") or fields.get("n_routed_experts") or fields["num_local_experts"],
        "num_experts_per_tok": fields["num_experts_per_tok"],
        "base_moe_mlp_dim": fields.get("moe_intermediate_size") or fields["intermediate_size"],
        "first_num_dense_layers": len(dense),
        "norm_topk_prob": fields.get("norm_topk_prob"),
    }


def _olmoe3(fields: dict[str, Any]) -> dict[str, Any]:
    shared, uneven = divmod(fields.get("shared_expert_intermediate_size") or 0, fields["moe_intermediate_size"])
    scale, heads = fields.get("embed_scale") or 1, fields.get("linear_num_key_heads")
    unsupported = {
        "shared_expert_intermediate_size": uneven,
        "embed_scale": scale != 1 and abs(scale**2 - fields["hidden_size"]) > 1e-3,
        "normalize_expert_weights": fields.get("normalize_expert_weights") not in (None, 1),
        "attention_gate_type": fields.get("attention_gate_type") not in (None, "elementwise"),
        "linear_num_value_heads": fields.get("linear_num_value_heads") != heads,
        "use_rope": fields.get("use_rope", True) and "L" in _windows(fields)["attention_pattern"],
    }
    for field in filter(unsupported.get, unsupported):
        raise InputError(f"{field}={fields.get(field)} is not supported with this model's other fields.")
    own_gains = "head_gains" if fields.get("qk_norm_per_head_gains") else "head"
    return {
        "scale_embedding": scale != 1,
        "use_embedding_norm": fields["embed_norm"],
        "use_pre_norm": fields["use_peri_ln"],
        "qk_norm_scope": own_gains if fields["use_head_qk_norm"] else "projection",
        "use_attention_gate": bool(fields.get("attention_gate_type")),
        "use_scalable_softmax": fields.get("scalable_softmax", False),
        **({} if fields.get("use_rope", True) else {"rope_type": "nope"}),
        "kda_num_heads": heads,
        "kda_key_dim": fields.get("linear_key_head_dim"),
        "kda_value_dim": fields.get("linear_value_head_dim"),
        "kda_conv_taps": fields.get("linear_conv_kernel_dim", 4),
        "kda_allow_negative_eigenvalues": fields.get("linear_allow_neg_eigval", False),
        "kda_norm_epsilon": fields.get("linear_norm_eps", 1e-5),
        "shared_experts": shared,
        "moe_latent_dim": fields.get("latent_moe_dim") or 0,
        "routed_score_func": fields["gating_function"],
        "norm_topk_prob": fields.get("normalize_expert_weights") == 1,
        "routed_scaling_factor": None if fields["restore_weight_scale"] else 1,
        "emo_min_document_expert_pool": fields.get("emo_min_document_expert_pool") or 0,
        "emo_max_document_expert_pool": fields.get("emo_max_document_expert_pool") or 0,
        "emo_eval_document_expert_pool": fields.get("emo_eval_document_expert_pool"),
        "eos_token_id": fields.get("emo_eos_token_id"),
        "load_balance_form": "olmo_global" if fields.get("global_load_balancing") else "olmo_local",
    }


def _windows(fields: dict[str, Any]) -> dict[str, Any]:
    pattern = fields.get("pattern", "G")
    if fields.get("layer_types"):
        pattern = "".join(_choose("layer_types", kind, LAYER_TYPES) for kind in fields["layer_types"])
    elif fields.get("use_sliding_window"):
        pattern = ("G" * fields.get("max_window_layers", 28)).ljust(fields["num_hidden_layers"], "L")
    window = fields.get("sliding_window") if "L" in pattern else None
    return {"attention_pattern": pattern if window else pattern.replace("L", "G"), "sliding_window_size": window or 0}


def _rope(fields: dict[str, Any]) -> dict[str, Any]:
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    values: dict[str, Any] = {}
    if "full_attention" in rope:
        rope, local = rope["full_attention"], rope.get("sliding_attention") or rope["full_attention"]
        scaled = local.get("rope_type", "default") != "default"
        if scaled and local | {"rope_theta": 0} != rope | {"rope_theta": 0}:
            raise InputError("sliding and full layers with different RoPE scalings are not supported.")
        values = {"local_rope_max_timescale": local.get("rope_theta", -1), "local_rope_scaling": scaled}
    for field in ("partial_rotary_factor", "mscale", "mscale_all_dim"):
        if rope.get(field, fields.get(field)) not in (None, 1):
            raise InputError(f"{field} other than 1 is not supported.")
    kind = _choose("rope_type", rope.get("rope_type") or rope.get("type") or "default", ROPE_TYPES)
    values |= {"rope_type": kind, "rope_max_timescale": rope.get("rope_theta") or fields.get("rope_theta") or 10_000}
    if kind != "default":
        original = rope.get("original_max_position_embeddings") or fields["max_position_embeddings"]
        values |= {"rope_factor": rope["factor"], "original_max_position_embeddings": original}
    if kind == "llama3.1":
        values |= {"rope_low_freq_factor": rope["low_freq_factor"], "rope_high_freq_factor": rope["high_freq_factor"]}
    if kind == "yarn":
        values |= {
            "beta_fast": rope.get("beta_fast") or 32,
            "beta_slow": rope.get("beta_slow") or 1,
            "rope_truncate": rope.get("truncate", True),
            # Equal mscale and mscale_all_dim cancel.
            "rope_attention_scaling": "attention_factor" in rope or not {"mscale", "mscale_all_dim"} <= set(rope),
            "rope_attention_factor": rope.get("attention_factor"),
        }
    return values


def _choose(field: str, value: str, known: dict[str, Any]) -> Any:
    if value not in known:
        raise InputError(f"{field}={value} is not supported. These are: {', '.join(known)}.")
    return known[value]
