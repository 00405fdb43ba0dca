"""The fields of config.json that transformers does without, but that publishers write and servers read.

Each follows from the fields that the class obeys, so none changes the model.
"""

from collections.abc import Callable

from maxtext.convert.huggingface.families.mapping import Fields

_LLAMA3_LENGTH = 8192
_QWEN_WINDOW_LAYERS = 28


def _period(fields: Fields) -> int | None:
    """Returns n if exactly every nth layer has full attention."""
    full = [kind == "full_attention" for kind in fields["layer_types"]]
    period = [*full, True].index(True) + 1
    return period if full == [(number + 1) % period == 0 for number in range(len(full))] else None


def _period_as(name: str, fields: Fields) -> Fields:
    return {name: period} if (period := _period(fields)) else {}


def _original_length(fields: Fields) -> Fields:
    """Returns the original length of Llama 3's scaling as a top-level field, where llama.cpp looks for it.

    Without the field, llama.cpp takes Llama 3's own length.
    """
    scaling, name = fields.get("rope_scaling") or {}, "original_max_position_embeddings"
    return {name: scaling[name]} if scaling.get("rope_type") == "llama3" and scaling[name] != _LLAMA3_LENGTH else {}


def _kimi_linear(fields: Fields) -> Fields:
    def numbers(kind: str) -> list[int]:
        return [number for number, own in enumerate(fields["layer_types"], 1) if own == kind]

    linear = {
        "full_attn_layers": numbers("full_attention"),
        "kda_layers": numbers("linear_attention"),
        "head_dim": fields["linear_head_dim"],
        "num_heads": fields["linear_num_heads"],
        "short_conv_kernel_size": fields["linear_conv_kernel_dim"],
    }
    return {
        "linear_attn_config": linear,
        "first_k_dense_replace": fields["mlp_layer_types"].index("sparse"),
        "mla_use_nope": True,
        "moe_router_activation_func": "sigmoid",
    }


def _gemma4(fields: Fields) -> Fields:
    full = next(iter(fields["per_layer_config"].values()), fields)
    return {"global_head_dim": full["head_dim"], "num_global_key_value_heads": full["num_key_value_heads"]}


def _local_theta(fields: Fields) -> Fields:
    local = fields.get("rope_parameters", {}).get("sliding_attention", {})
    return {"rope_local_base_freq": local["rope_theta"]} if local else {}


def _delta_period(fields: Fields) -> Fields:
    return _period_as("full_attention_interval", fields)


_NEEDED: dict[str, Callable[[Fields], Fields]] = {
    "deepseek_v3": lambda fields: {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    "kimi_linear": _kimi_linear,
    "gemma3_text": lambda fields: _period_as("sliding_window_pattern", fields),
    "gemma4_text": _gemma4,
    "afmoe": lambda fields: {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "qwen3_next": _delta_period,
    "qwen3_5_text": _delta_period,
    "qwen3_5_moe_text": _delta_period,
    "qwen4_exp_text": _delta_period,
}


def _first_windowed(fields: Fields) -> Fields:
    """Returns max_window_layers. Without windows, any number from the depth up will do, such as the class's default."""
    kinds = fields["layer_types"]
    first = kinds.index("sliding_attention") if "sliding_attention" in kinds else max(len(kinds), _QWEN_WINDOW_LAYERS)
    return {"max_window_layers": first}


def _gpt_oss(fields: Fields) -> Fields:
    length = fields.get("rope_scaling", {}).get("original_max_position_embeddings", fields["max_position_embeddings"])
    return {"experts_per_token": fields["num_experts_per_tok"], "initial_context_length": length}


_CUSTOMARY: dict[str, Callable[[Fields], Fields]] = {
    "llama": lambda fields: {"pretraining_tp": 1},
    "qwen2": _first_windowed,
    "qwen3": _first_windowed,
    "smollm3": _first_windowed,
    "gemma2": lambda fields: {"hidden_act": fields["hidden_activation"], "cache_implementation": "hybrid"},
    "gemma3_text": lambda fields: _local_theta(fields) | {"attn_logit_softcapping": None},
    "gemma4_text": lambda fields: dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size")),
    "qwen3_moe": lambda fields: {"decoder_sparse_step": 1},
    "qwen3_next": lambda fields: {"decoder_sparse_step": 1},
    "qwen3_5_text": lambda fields: {"attn_output_gate": True},
    "qwen3_5_moe_text": lambda fields: {"attn_output_gate": True},
    "gpt_oss": _gpt_oss,
    "afmoe": lambda fields: _period_as("global_attn_every_n_layers", fields),
    "deepseek_v3": lambda fields: {"moe_layer_freq": 1, "ep_size": 1},
    "kimi_linear": lambda fields: (
        {"moe_layer_freq": 1, "use_grouped_topk": True, "model_max_length": fields["max_position_embeddings"]}
    ),
}
_WITH_BALANCING_LOSS = {
    "mixtral",
    "olmoe",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5_moe_text",
    "llama4_text",
    "gpt_oss",
    "qwen4_exp_text",
}


def needed(fields: Fields) -> Fields:
    """Returns the fields without which vLLM or llama.cpp refuses the model of `fields`, or computes another."""
    return _original_length(fields) | _NEEDED.get(fields["model_type"], lambda fields: {})(fields)


def customary(fields: Fields, balance_weight: float) -> Fields:
    """Returns the other fields of the publisher's file, which say what a reader would assume."""
    common: Fields = {"attention_dropout": 0.0, "use_cache": True}
    if "rope_theta" in fields and "rope_parameters" not in fields:
        common["rope_scaling"] = None
    if fields["model_type"] in _WITH_BALANCING_LOSS:  # transformers adds the loss only for a user who turns it on.
        common["output_router_logits"] = False
        common |= {"router_aux_loss_coef": balance_weight} if balance_weight else {}
    return common | _CUSTOMARY.get(fields["model_type"], lambda fields: {})(fields)
