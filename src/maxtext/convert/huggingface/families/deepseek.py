"""The mappings for the classes with latent attention: DeepSeek V3, which is Kimi K2's too, and Kimi Linear."""

import math
from typing import Any

from maxtext.convert.huggingface.families.links import (
    ATTENTION_BIAS,
    HEADLESS_SIZES,
    ONLY_SILU,
    activation,
    experts,
    grouped_routing,
    layers,
    read_mlp_layer_types,
    routed_layers,
    windows,
    write_mlp_layer_types,
)
from maxtext.convert.huggingface.families.mapping import Family, Fields, Keys, Link, only_written, same
from maxtext.convert.huggingface.families.ropes import rope
from maxtext.errors import InputError

_FIXED = {"attention_type": "mla", "mla_norm_epsilon": 1e-6}  # The narrow norms do not read rms_norm_eps.
_LATENT = (
    *HEADLESS_SIZES,
    *ATTENTION_BIAS,
    only_written(lambda config, spec: {"num_key_value_heads": spec.query_heads}),
    same("q_lora_rank", "q_lora_rank", 0, lambda config, spec: config.q_lora_rank or None),
    same("kv_lora_rank", "kv_lora_rank", 512),
    same("qk_nope_head_dim", "qk_nope_head_dim", 128),
    same("qk_rope_head_dim", "qk_rope_head_dim", 64),
    same("v_head_dim", "v_head_dim", 128),
)
_ROPE = rope()


def _read_rope(fields: Fields) -> Keys:
    """Returns the RoPE keys. mscale_all_dim scales all attention logits, and the two mscales the rotary part."""
    scaling = dict(fields.get("rope_scaling") or fields.get("rope_parameters") or {})
    mscale, mscale_all_dim = scaling.pop("mscale", None), scaling.pop("mscale_all_dim", None) or 0
    if mscale and mscale_all_dim and scaling.get("attention_factor") is None:
        factor, all_dim_factor = (1 + 0.1 * scale * math.log(scaling["factor"]) for scale in (mscale, mscale_all_dim))
        scaling["attention_factor"] = factor / all_dim_factor
    keys = _ROPE.read(fields | {"rope_scaling": None, "rope_parameters": scaling})
    if mscale_all_dim and keys["rope_type"] != "yarn":
        raise InputError("mscale_all_dim is supported only with the rope_type yarn.")
    return keys | {
        "mscale": mscale_all_dim,
        "rope_pair_layout": "neighbours" if fields["rope_interleave"] else "halves",
    }


def _write_rope(config: Any, spec: Any) -> Fields:
    fields = _ROPE.write(config, spec) | {"rope_interleave": config.rope_pair_layout == "neighbours"}
    if config.rope_type == "yarn" and "rope_scaling" in fields:
        # Readers that do not know attention_factor take the ratio of the two mscales.
        amplitude, growth = fields["rope_scaling"]["attention_factor"], 0.1 * math.log(fields["rope_scaling"]["factor"])
        mscale = (amplitude * (1 + config.mscale * growth) - 1) / growth if amplitude != 1 and growth else config.mscale
        fields["rope_scaling"] |= {"type": "yarn", "mscale": mscale, "mscale_all_dim": config.mscale}
    return fields


DEEPSEEK_V3 = Family(
    "DeepseekV3",
    _FIXED | {"decoder_block": "deepseek"},
    (
        *_LATENT,
        activation(),
        windows(),
        Link(_read_rope, _write_rope),
        *experts("n_routed_experts", "moe_intermediate_size"),
        *grouped_routing(),
        same("first_k_dense_replace", "first_num_dense_layers", 3),
    ),
    defaults={"q_lora_rank": 1536, "rope_interleave": True, "n_group": 8, "topk_group": 4}
    | {"routed_scaling_factor": 2.5},
    tensors={"shared_experts.": "shared_expert."},
    routed=True,
    mtp="layers",
)

_BY_LAYER = windows("layer_types", letters="GK")
_PUBLISHED = {"head_dim": "kda_key_dim", "num_heads": "kda_num_heads", "short_conv_kernel_size": "kda_conv_taps"}


def _read_kimi_layers(fields: Fields) -> Keys:
    """Returns the keys for the layer kinds and KDA's sizes, from either form of the config.

    Published files have a linear_attn_config, which numbers the layers from 1, and a first_k_dense_replace.
    """
    older, numbers = fields.get("linear_attn_config") or {}, layers(fields)
    full = [number - 1 for number in older["full_attn_layers"]] if "full_attn_layers" in older else numbers[4::4]
    keys = _BY_LAYER.read(fields | {"pattern": "".join("G" if number in full else "K" for number in numbers)})
    routed = [number >= fields.get("first_k_dense_replace", 1) for number in numbers]
    if fields.get("mlp_layer_types"):
        routed = read_mlp_layer_types(fields)
    keys |= routed_layers("mlp_layer_types", [number for number in numbers if routed[number]], len(numbers))
    keys |= {key: older[name] for name, key in _PUBLISHED.items() if name in older}
    size = keys.get("kda_key_dim") or fields.get("linear_head_dim", 128)
    return keys | {"kda_key_dim": size, "kda_value_dim": size, "kda_norm_epsilon": fields["rms_norm_eps"]}


def _write_kimi_layers(config: Any, spec: Any) -> Fields:
    fields = write_mlp_layer_types(config, spec)
    return fields | _BY_LAYER.write(config, spec) | {"linear_head_dim": config.kda_key_dim or config.head_dim}


KIMI_LINEAR = Family(
    "KimiLinear",
    _FIXED | {"decoder_block": "kimi_linear"},
    (
        *_LATENT,
        ONLY_SILU,
        same("num_experts num_local_experts", "num_experts"),
        same("num_experts_per_token num_experts_per_tok", "num_experts_per_tok"),
        same("moe_intermediate_size", "base_moe_mlp_dim"),
        *grouped_routing("num_shared_experts", "moe_renormalize", "num_expert_group"),
        same("linear_num_heads", "kda_num_heads", 32, lambda config, spec: config.kda_num_heads or spec.query_heads),
        same("linear_conv_kernel_dim", "kda_conv_taps", 4),
        Link(_read_kimi_layers, _write_kimi_layers),
    ),
    defaults={"rms_norm_eps": 1e-5, "routed_scaling_factor": 2.446},
    tensors={
        "block_sparse_moe.": "mlp.",
        "shared_experts.": "shared_expert.",
        "b_proj": "beta_proj",
        "{expert}.w1.": "{expert}.gate_proj.",
        "{expert}.w2.": "{expert}.down_proj.",
        "{expert}.w3.": "{expert}.up_proj.",
        "f_a_proj": "f_proj_1",
        "f_b_proj": "f_proj_2",
        "g_a_proj": "g_proj_1",
        "g_b_proj": "g_proj_2",
    },
    in_memory_names={".forget_gate.": ".", ".mlp.shared_experts.": ".block_sparse_moe.shared_experts."},
    module_names={".block_sparse_moe.": ".mlp.", ".self_attn.f_": ".self_attn.forget_gate.f_"},
    # transformers saves even a dense MLP as block_sparse_moe. The publisher does not, and servers read only its form.
    default_named_stacks=lambda fields: ("mlp",) if "linear_attn_config" in fields else (),
    unit_axes={"delta_attention.log_rate": (2, 1)},
    routed=True,
)
