"""Hugging Face's name for each of our weights: the usual name, and the names of the families that differ."""

from maxtext.convert.huggingface.families.catalogue import FAMILIES

_OUTSIDE_LAYERS = {
    "embedding": "model.embed_tokens.weight",
    "embedding_norm.scale": "model.embed_norm.weight",
    "final_norm.scale": "model.norm.weight",
    "head": "lm_head.weight",
}
_ARRAYS = {"kernel": "weight", "bias": "bias"}
_MLP = {
    f"{name}.{ours}": f"{name}_proj.{theirs}" for name in ("gate", "up", "down") for ours, theirs in _ARRAYS.items()
}
_PROJECTIONS = {
    f"{name}.{ours}": f"{name[0]}_proj.{theirs}"
    for name in ("query", "key", "value", "out")
    for ours, theirs in _ARRAYS.items()
}
_ATTENTION = {
    **_PROJECTIONS,
    "query_norm.scale": "q_norm.weight",
    "key_norm.scale": "k_norm.weight",
    "gate.kernel": "g_proj.weight",
    "softmax_scale": "ssmax_scale",
    "sinks": "sinks",
    "query_down.kernel": "q_a_proj.weight",
    "query_down.bias": "q_a_proj.bias",
    "query_rank_norm.scale": "q_a_layernorm.weight",
    "query_up.kernel": "q_b_proj.weight",
    "key_value_down.kernel": "kv_a_proj_with_mqa.weight",
    "key_value_down.bias": "kv_a_proj_with_mqa.bias",
    "key_value_norm.scale": "kv_a_layernorm.weight",
    "key_value_up.kernel": "kv_b_proj.weight",
}
_DELTA_ATTENTION = {
    **_PROJECTIONS,
    **{f"{name}_conv": f"{name[0]}_conv1d.weight" for name in ("query", "key", "value")},
    "beta.kernel": "beta_proj.weight",
    "decay_in.kernel": "f_proj_1.weight",
    "decay_out.kernel": "f_proj_2.weight",
    "decay_bias": "dt_bias",
    "log_rate": "A_log",
    "gate_in.kernel": "g_proj_1.weight",
    "gate_out.kernel": "g_proj_2.weight",
    "gate_bias": "g_proj_2.bias",
    "out_norm.scale": "o_norm.weight",
}
_GATED_DELTA = _DELTA_ATTENTION | {
    "beta.kernel": "b_proj.weight",
    "decay.kernel": "a_proj.weight",
    "gate.kernel": "g_proj.weight",
    "out_norm_gain": "o_norm.weight",
}
_MOE = {
    "shared_gate": "shared_expert_gate.weight",
    "router.kernel": "gate.weight",
    "router.bias": "gate.e_score_correction_bias",
    "router.logit_bias": "gate.bias",
    "latent_down.kernel": "latent_down_proj.weight",
    "latent_up.kernel": "latent_up_proj.weight",
    **{f"experts.{weight.replace('.', '_')}": f"experts.{{expert}}.{tensor}" for weight, tensor in _MLP.items()},
    **{f"shared.{weight}": f"shared_expert.{tensor}" for weight, tensor in _MLP.items()},
}
_NORM = {"scale": "weight"}
# For each part of a layer: their module, and the tensors in it.
_PARTS = {
    "attention": ("self_attn", _ATTENTION),
    "global_attention": ("self_attn", _ATTENTION),
    "reusing_attention": ("self_attn", _ATTENTION),
    "reusing_global_attention": ("self_attn", _ATTENTION),
    "wide_mlp": ("mlp", _MLP),
    "delta_attention": ("self_attn", _DELTA_ATTENTION),
    "gated_delta": ("linear_attn", _GATED_DELTA),
    "mlp": ("mlp", _MLP),
    "moe": ("mlp", _MOE),
    "hash_moe": ("mlp", _MOE | {"router.expert_ids": "gate.tid2eid"}),
    "pre_attention_norm": ("input_layernorm", _NORM),
    "post_attention_norm": ("post_attention_layernorm", _NORM),
    "pre_mlp_norm": ("pre_feedforward_layernorm", _NORM),
    "post_mlp_norm": ("post_feedforward_layernorm", _NORM),
}
_USUAL = _OUTSIDE_LAYERS | {
    f"layers.{part}.{weight}": f"model.layers.{{layer}}.{module}.{tensor}"
    for part, (module, tensors) in _PARTS.items()
    for weight, tensor in tensors.items()
}
# These tensors lie directly in their layer, in no module.
_USUAL |= {
    f"layers.{weight}": f"model.layers.{{layer}}.{tensor}"
    for weight, tensor in {
        "layer_scalar.factor": "layer_scalar",
        "moe.router.input_gain": "router.scale",
        "moe.router.expert_gain": "router.per_expert_scale",
        "moe.shared_norm.scale": "post_feedforward_layernorm_1.weight",
        "moe.routed_in_norm.scale": "pre_feedforward_layernorm_2.weight",
        "moe.routed_out_norm.scale": "post_feedforward_layernorm_2.weight",
        "mtp.embedding_norm.scale": "enorm.weight",
        "mtp.hidden_norm.scale": "hnorm.weight",
        "mtp.projection.kernel": "eh_proj.weight",
        "mtp.final_norm.scale": "shared_head.norm.weight",
    }.items()
}
# The shared tables, of which an MTP layer has copies in the form "layers".
MTP_COPIES = {"embedding": "embed_tokens.weight", "head": "shared_head.head.weight"}
_MTP_MODULE = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
_MTP_MODULE["shared_head.norm"] = "norm"


def tensor_name(weight: str, post_attention_norm: bool) -> str | None:
    """Returns the usual name of a weight such as layers.attention.query.kernel, or None if no family has it.

    It has {layer} and {expert} for the axes on which our weight stacks their tensors.
    """
    if weight == "layers.pre_mlp_norm.scale" and not post_attention_norm:
        # They call the first norm after attention "post attention", even when it is the MLP's input norm.
        return _USUAL["layers.post_attention_norm.scale"]
    return _USUAL.get(weight)


def own_name(tensor: str, model_type: str) -> str:
    """Returns the name that `model_type` gives to the tensor with this usual name."""
    for own, usual in FAMILIES[model_type].tensors.items():
        tensor = tensor.replace(usual, own)
    return tensor


def mtp_tensor_name(form: str, first: int, depth: int, tensor: str) -> str | None:
    """Returns the full name of a tensor of the MTP layer at `depth`, from 0, or None if the form has no such layer.

    In the form "layers", MTP layers follow the model's `first` layers. The form "module" holds only one.
    """
    if form == "layers":
        return f"model.layers.{first + depth}.{tensor}"
    if not form or depth:
        return None
    own = _MTP_MODULE.get(tensor.removesuffix(".weight"))
    return f"mtp.{own}.weight" if own else f"mtp.layers.0.{tensor}"
