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
LAYER_TYPES = {"full_attention": "G", "sliding_attention": "L"}
ROPE_TYPES = {"default": "default", "llama3": "llama3.1", "yarn": "yarn"}
UNSUPPORTED = (
    "attention_bias",
    "mlp_bias",
    "attention_dropout",
    "quantization_config",
    "rope_interleaved",
    "use_bidirectional_attention",
)


def model_settings(source: str) -> Settings:
    """The architecture of the model at `source`, in Hugging Face's parametrisation, with its tokenizer."""
    path = hub.locate(source, "config.json")
    if path is None:
        raise InputError(f"{source} has no config.json. Give the folder that save_pretrained wrote.")
    name = f"{source.rstrip('/')}/config.json"
    fields = hub.read_json(path)
    try:
        values = _translate(fields)
    except KeyError as error:
        raise InputError(f"{name} lacks the field {error}.") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{name} has a field of the wrong type ({error}).") from error
    values |= {"tokenizer_type": "huggingface", "tokenizer_path": source, "add_bos": None}
    return {key: Setting(value, f"from {name}") for key, value in values.items()}


def _translate(fields: dict[str, Any]) -> dict[str, Any]:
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
        "base_mlp_dim": fields["intermediate_size"],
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
        **fixed,
    }


def _windows(fields: dict[str, Any]) -> dict[str, Any]:
    pattern = fields.get("pattern", "G")
    if fields.get("layer_types"):
        pattern = "".join(_choose("layer_types", kind, LAYER_TYPES) for kind in fields["layer_types"])
    elif fields.get("use_sliding_window"):
        pattern = ("G" * fields.get("max_window_layers", 28)).ljust(fields["num_hidden_layers"], "L")
    window = fields.get("sliding_window") if "L" in pattern else None
    return {"attention_pattern": pattern if window else "G", "sliding_window_size": window or 0}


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
    values |= {"rope_type": kind, "rope_max_timescale": rope.get("rope_theta") or fields.get("rope_theta", 10_000)}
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
