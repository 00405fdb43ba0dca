"""The mapping for OLMoE3's class, which has KDA, latent experts and EMO's pools."""

from typing import Any

from maxtext.convert.huggingface.families.links import SIZES, activation, dense_layers, experts, read_windows, windows
from maxtext.convert.huggingface.families.mapping import (
    Family,
    Fields,
    Keys,
    Link,
    either,
    if_there,
    only_written,
    same,
)
from maxtext.convert.huggingface.families.ropes import rope
from maxtext.errors import InputError
from maxtext.layers.attention.keys import AttentionSpec


def _read_joint(fields: Fields) -> Keys:
    """Returns the keys that depend on several fields."""
    shared, uneven = divmod(fields.get("shared_expert_intermediate_size") or 0, fields["moe_intermediate_size"])
    scale, use_rope = fields.get("embed_scale") or 1, fields.get("use_rope", True)
    unsupported = {
        "shared_expert_intermediate_size": uneven,
        "embed_scale": scale != 1 and abs(scale**2 - fields["hidden_size"]) > 1e-3,
        "linear_num_value_heads": fields.get("linear_num_value_heads") != fields.get("linear_num_key_heads"),
        "use_rope": use_rope and "L" in read_windows(fields)["attention_pattern"],
    }
    for field, is_unsupported in unsupported.items():
        if is_unsupported:
            raise InputError(f"{field}={fields.get(field)} is not supported with this model's other fields.")
    own_gains = "head_gains" if fields.get("qk_norm_per_head_gains") else "head"
    return {
        "shared_experts": shared,
        "scale_embedding": scale != 1,
        "qk_norm_scope": own_gains if fields["use_head_qk_norm"] else "projection",
        **({} if use_rope else {"rope_type": "nope"}),
    }


def _write_joint(config: Any, spec: Any) -> Fields:
    has_rope = any(each.rope for each in spec.find_all(AttentionSpec))
    return {
        "shared_expert_intermediate_size": spec.moe.shared_dim or None,
        "embed_scale": spec.scales.embedding,
        "use_head_qk_norm": config.qk_norm_scope != "projection",
        "qk_norm_per_head_gains": config.qk_norm_scope == "head_gains",
        "attention_hidden_size": spec.query_heads * spec.head_dim,
        "use_cache": False,  # The class has no cache for KDA or scalable softmax.
        **({} if has_rope else {"use_rope": False}),
    }


def _write_windows(config: Any, spec: Any) -> Fields:
    """Returns the window fields. They have no window if the model has RoPE, as we do not read this class with both."""
    letters = "GLK" if config.rope_type == "nope" else "GK"
    return windows("layer_types", "sliding_window", letters=letters, unused=4096).write(config, spec)


_KDA = if_there(
    lambda spec: spec.delta,
    same("linear_num_key_heads", "kda_num_heads", None, lambda config, spec: spec.delta.heads),
    only_written(lambda config, spec: {"linear_num_value_heads": spec.delta.heads}),
    same("linear_key_head_dim", "kda_key_dim", None, lambda config, spec: spec.delta.key_dim),
    same("linear_value_head_dim", "kda_value_dim", None, lambda config, spec: spec.delta.value_dim),
    same("linear_conv_kernel_dim", "kda_conv_taps", 4),
    same("linear_allow_neg_eigval", "kda_allow_negative_eigenvalues", False),
    same("linear_norm_eps", "kda_norm_epsilon", 1e-5),
)
_POOLS = if_there(
    lambda spec: spec.routing.pools,
    same("emo_min_document_expert_pool", "emo_min_document_expert_pool", 0),
    same("emo_max_document_expert_pool", "emo_max_document_expert_pool", 0),
    same(
        "emo_eval_document_expert_pool",
        "emo_eval_document_expert_pool",
        None,
        lambda config, spec: spec.routing.pools.evaluation,
    ),
    same("emo_eos_token_id", "eos_token_id", None),
)
FAMILY = Family(
    "Olmo3Moe",
    {"decoder_block": "olmoe3"},
    (
        *SIZES,
        activation(),
        rope("flat"),
        Link(read_windows, _write_windows),
        *experts("n_routed_experts", "moe_intermediate_size"),
        dense_layers("dense_layers_indices"),
        same("dense_mlp_intermediate_size intermediate_size", "base_mlp_dim"),
        same("embed_norm", "use_embedding_norm"),
        same("use_peri_ln", "use_pre_norm"),
        same("scalable_softmax", "use_scalable_softmax", False),
        same("latent_moe_dim", "moe_latent_dim", 0, lambda config, spec: spec.moe.latent_dim or None),
        either("gating_function", "routed_score_func", {"softmax": "softmax", "sigmoid": "sigmoid"}),
        either("attention_gate_type", "use_attention_gate", {None: False, "elementwise": True}),
        either("normalize_expert_weights", "norm_topk_prob", {None: False, 1.0: True}),
        either(
            "global_load_balancing", "load_balance_form", {False: "olmo_local", None: "olmo_local", True: "olmo_global"}
        ),
        either(
            "restore_weight_scale",
            "routed_scaling_factor",
            {False: 1, True: None},
            lambda config, spec: None if spec.moe.scale == spec.moe.top_k else 1,
        ),
        *_KDA,
        *_POOLS,
        Link(_read_joint, _write_joint),
    ),
    tensors={"mlp.router.gate.": "mlp.gate.", "pre_attention_layernorm": "input_layernorm"},
    without_peft=("moe.experts.",),  # The class reads their weights without calling their modules.
    routed=True,
    refused=("attention_bias", "mlp_bias"),
)
