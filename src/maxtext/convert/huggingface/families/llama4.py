"""The mapping for Llama 4's text model."""

from typing import Any

from maxtext.convert.huggingface.families.links import (
    ATTENTION_BIAS,
    ROPE_FLAGS,
    SIZES,
    activation,
    by_layer,
    experts,
    layers,
    read_rope_flags,
    routed_layers,
)
from maxtext.convert.huggingface.families.mapping import Family, Fields, Keys, Link, choose, same
from maxtext.convert.huggingface.families.ropes import rope

_LAYER_TYPES = {"chunked_attention": "L", "full_attention": "G"}


def _read_layers(fields: Fields) -> Keys:
    """Returns the attention pattern and the routed layers. By default, the layers with RoPE have chunked attention."""
    pattern = "".join("L" if flag else "G" for flag in read_rope_flags(fields))
    if fields.get("layer_types"):
        pattern = "".join(choose("layer_types", kind, _LAYER_TYPES) for kind in by_layer(fields, "layer_types"))
    chunk = fields.get("attention_chunk_size") if "L" in pattern else None
    step, numbers = fields.get("interleave_moe_layer_step", 1), layers(fields)
    routed = numbers[step - 1 :: step] if fields.get("moe_layers") is None else fields["moe_layers"]
    keys = {"attention_pattern": pattern if chunk else "G", "chunk_attn_window_size": chunk or 0}
    return keys | routed_layers("moe_layers", sorted(set(routed) & set(numbers)), len(numbers))


def _write_layers(config: Any, spec: Any) -> Fields:
    chunk = config.chunk_attn_window_size
    types = ["chunked_attention" if chunk and letter == "L" else "full_attention" for letter in config.layer_pattern]
    fields = {"layer_types": types, "attention_chunk_size": chunk or 8192, "moe_layers": list(spec.owners["moe"])}
    return fields | {"interleave_moe_layer_step": config.interleave_moe_layer_step}


FAMILY = Family(
    "Llama4",
    {"decoder_block": "llama4", "shared_experts": 1},
    (
        *SIZES,
        activation(),
        rope(),
        ROPE_FLAGS,
        *ATTENTION_BIAS,
        Link(_read_layers, _write_layers),
        *experts("num_local_experts", "intermediate_size"),
        same("intermediate_size_mlp", "base_mlp_dim", 16384),
        same("use_qk_norm", "use_qk_norm", True),
        # The first published files have a 4 for true.
        Link(
            lambda fields: {"temperature_tuning": bool(fields.get("attn_temperature_tuning", True))},
            lambda config, spec: {"attn_temperature_tuning": config.temperature_tuning},
        ),
        same("floor_scale", "temperature_floor_scale", 8192),
        same("attn_scale", "temperature_attn_scale", 0.1),
    ),
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 500_000, "head_dim": 128, "num_key_value_heads": 8}
    | {"attention_chunk_size": 8192},
    tensors={"mlp.router.": "mlp.gate.", "feed_forward.": "mlp."},
    fused="columns",
    routed=True,
)
