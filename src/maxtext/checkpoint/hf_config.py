"""Finds the Hugging Face class that computes a model, and writes its config.json.

A class is given only the fields that it obeys. It fits if those, read back, are the same architecture.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from maxtext.checkpoint.conversion import architecture
from maxtext.configs import huggingface, pyconfig
from maxtext.configs.files import Setting
from maxtext.configs.schema import Architecture, Config
from maxtext.errors import InputError
from maxtext.specs.model import Llama3Scaling, ModelSpec, MoeSpec, RopeSpec, YarnScaling, model_spec

Fields = dict[str, Any]
DENSE = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen3": "Qwen3",
    "gemma2": "Gemma2",
    "olmo2": "Olmo2",
    "olmo3": "Olmo3",
}
ROUTED = {"mixtral": "Mixtral", "qwen3_moe": "Qwen3Moe", "olmo3moe": "Olmo3Moe"}
ACTIVATIONS = {"silu": "silu", "gelu": "gelu_pytorch_tanh", "relu": "relu"}
LAYER_TYPES = {letter: name for name, letter in huggingface.LAYER_TYPES.items()}


class Description(NamedTuple):
    fields: Fields
    spec: ModelSpec  # With the class's parametrisation.


def describe(config: Config) -> Description:
    """The class of `decoder_block` if it fits, and otherwise the first that does."""
    spec, misfits = model_spec(config), []
    for family in sorted(ROUTED if spec.moe else DENSE, key=lambda family: not _is_of_block(family, config)):
        fields = _fields(family, config, spec)
        given = {key: Setting(value, "exported") for key, value in huggingface.translate(fields).items()}
        theirs, _ = pyconfig.resolve(given)
        keys = [] if architecture(model_spec(theirs)) == architecture(spec) else _misfit(config, theirs)
        if family in ("llama", "gemma2") and spec.emb_dim % spec.query_heads:
            keys.append(f"a base_emb_dim that is no multiple of base_num_query_heads={config.base_num_query_heads}")
        if not keys:
            return Description(fields, model_spec(theirs))
        misfits.append((fields["architectures"][0], keys))
    name, keys = min(misfits, key=lambda misfit: len(misfit[1]))
    raise InputError(
        f"No Hugging Face class computes this model. The nearest, {name}, cannot have {', '.join(keys)}. "
        "Only a model that is trained without that can be exported."
    )


def _is_of_block(family: str, config: Config) -> bool:
    return huggingface.FAMILIES[family][0]["decoder_block"] == config.decoder_block.lower()


def _misfit(ours: Config, theirs: Config) -> list[str]:
    """Our settings that the class has otherwise, of those that matter to this model."""

    def matters(key: str) -> bool:
        changed = ours.model_copy(update={key: getattr(theirs, key)})
        return architecture(model_spec(changed)) != architecture(model_spec(ours))

    sizes = ("base_", "global_parameter_scale", "sliding_window_size")  # These fit whenever the rest does.
    keys = [key for key in Architecture.model_fields if not key.startswith(sizes) and matters(key)]
    return [f"{key}={_typed(getattr(ours, key))}" for key in keys or ["decoder_block"]]


def _typed(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(value)}]"
    return "auto" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _fields(family: str, config: Config, spec: ModelSpec) -> Fields:
    activation = ACTIVATIONS.get(spec.activations[0], "silu")
    return {
        "architectures": [f"{(DENSE | ROUTED)[family]}ForCausalLM"],
        "model_type": family,
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.emb_dim,
        "intermediate_size": config.mlp_dim,
        "num_hidden_layers": len(spec.layers),
        "num_attention_heads": spec.query_heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "hidden_activation" if family == "gemma2" else "hidden_act": activation,
        "rms_norm_eps": spec.norm_epsilon,
        "tie_word_embeddings": spec.tied,
        "initializer_range": min(spec.init_std or 0.02, 1.0),
        "max_position_embeddings": max(config.max_target_length, *_stretched_lengths(spec), 0),
        **_windows(family, config),
        **_ropes(family, spec),
        **(_gemma2(config, spec) if family == "gemma2" else {}),
        **(_experts(family, config, spec, spec.moe) if spec.moe else {}),
    }


def _stretched_lengths(spec: ModelSpec) -> Iterator[int]:
    for layer in spec.layers:
        if layer.attention and layer.attention.rope and (scaling := layer.attention.rope.scaling):
            yield round(scaling.original_length * scaling.factor)


def _windows(family: str, config: Config) -> Fields:
    pattern = config.layer_pattern if family == "olmo3moe" else config.layer_pattern.replace("K", "G")
    if family == "olmo3moe" and config.rope_type != "nope":
        pattern = pattern.replace("L", "G")  # We do not read that class with both windows and RoPE.
    window = config.sliding_window_size if "L" in pattern else None
    everywhere = window if set(pattern) == {"L"} else None
    by_layer = {"layer_types": [LAYER_TYPES[letter] for letter in pattern], "sliding_window": window}
    match family:
        case "llama" | "olmo2":
            return {}
        case "mistral" | "mixtral":
            return {"sliding_window": everywhere}
        case "qwen3_moe":
            return {"sliding_window": everywhere, "use_sliding_window": bool(everywhere), "max_window_layers": 0}
        case "qwen3":
            return by_layer | {"use_sliding_window": bool(window)}
    return by_layer | {"sliding_window": window or 4096}  # These build a sliding mask even if no layer takes it.


def _ropes(family: str, spec: ModelSpec) -> Fields:
    """In the form of transformers 4, which 5 reads too. Only 5 has a RoPE for each type of layer."""
    ropes = {bool(layer.attention.window): layer.attention.rope for layer in spec.layers if layer.attention}
    full = ropes.get(False) or ropes.get(True)
    if full is None:
        return {"use_rope": False} if family == "olmo3moe" else {}
    fields: Fields = {"rope_theta": full.theta} | ({"rope_scaling": _scaling(full)} if full.scaling else {})
    if family == "olmo3":
        kinds = {"full_attention": full, "sliding_attention": ropes.get(True) or full}
        fields["rope_parameters"] = {kind: {"rope_theta": rope.theta, **_scaling(rope)} for kind, rope in kinds.items()}
    if family == "olmo3moe":
        fields["rope_parameters"] = {"rope_theta": full.theta, **_scaling(full)}
    return fields


def _scaling(rope: RopeSpec) -> Fields:
    match rope.scaling:
        case None:
            return {"rope_type": "default"}
        case Llama3Scaling(factor, length, low, high):
            own: Fields = {"rope_type": "llama3", "low_freq_factor": low, "high_freq_factor": high}
        case YarnScaling(factor, length, fast, slow, truncate):
            own = {"rope_type": "yarn", "beta_fast": fast, "beta_slow": slow, "truncate": truncate}
            own["attention_factor"] = rope.amplitude
    return own | {"factor": float(factor), "original_max_position_embeddings": length}


def _gemma2(config: Config, spec: ModelSpec) -> Fields:
    return {
        # The class takes a whole number. The query weights take what is left.
        "query_pre_attn_scalar": max(round(config.query_pre_attn_scalar or spec.head_dim), 1),
        "attn_logit_softcapping": spec.attention_cap,
        "final_logit_softcapping": spec.logits_cap,
    }


def _experts(family: str, config: Config, spec: ModelSpec, moe: MoeSpec) -> Fields:
    if family == "mixtral":
        return {"num_local_experts": moe.experts, "num_experts_per_tok": moe.top_k, "intermediate_size": moe.mlp_dim}
    dense = list(spec.owners.get("mlp", ()))
    fields = {"num_experts_per_tok": moe.top_k, "moe_intermediate_size": moe.mlp_dim}
    if family == "qwen3_moe":
        return fields | {"num_experts": moe.experts, "mlp_only_layers": dense, "norm_topk_prob": moe.normalize}
    return {
        **fields,
        **_olmoe3_mixers(config, spec),
        "n_routed_experts": moe.experts,
        "dense_layers_indices": dense,
        "dense_mlp_intermediate_size": config.mlp_dim,
        "shared_expert_intermediate_size": moe.shared_dim or None,
        "latent_moe_dim": moe.latent_dim or None,
        "gating_function": "sigmoid" if moe.sigmoid else "softmax",
        "normalize_expert_weights": 1.0 if moe.normalize else None,
        "restore_weight_scale": moe.scale == moe.top_k,
        "global_load_balancing": config.load_balance_form == "olmo_global",
        **_pools(spec),
    }


def _pools(spec: ModelSpec) -> Fields:
    if not (pools := spec.routing.pools):
        return {}
    sizes = {"min": pools.smallest, "max": pools.largest, "eval": pools.evaluation}
    return {f"emo_{which}_document_expert_pool": size for which, size in sizes.items()} | {
        "emo_eos_token_id": pools.eos
    }


def _olmoe3_mixers(config: Config, spec: ModelSpec) -> Fields:
    fields = {
        "embed_scale": spec.scales.embedding,
        "embed_norm": spec.embedding_norm,
        "use_peri_ln": spec.pre_norm,
        "attention_hidden_size": spec.query_heads * spec.head_dim,
        "use_head_qk_norm": config.qk_norm_scope != "projection",
        "qk_norm_per_head_gains": config.qk_norm_scope == "head_gains",
        "attention_gate_type": "elementwise" if spec.attention_gate else None,
        "scalable_softmax": spec.scalable_softmax,
        "use_cache": False,  # The class has no cache for KDA or scalable softmax.
    }
    if not (delta := spec.delta):
        return fields
    return fields | {
        "linear_num_key_heads": delta.heads,
        "linear_num_value_heads": delta.heads,
        "linear_key_head_dim": delta.key_dim,
        "linear_value_head_dim": delta.value_dim,
        "linear_conv_kernel_dim": delta.taps,
        "linear_allow_neg_eigval": delta.beta_limit == 2,
        "linear_norm_eps": delta.norm_epsilon,
    }
