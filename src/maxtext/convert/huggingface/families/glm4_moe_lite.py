"""The mapping for GLM-4.7-Flash, which is DeepSeek V3 with a list of its dense layers."""

from dataclasses import replace

from maxtext.convert.huggingface.families.deepseek import DEEPSEEK_V3
from maxtext.convert.huggingface.families.links import layers, read_mlp_layer_types, write_mlp_layer_types
from maxtext.convert.huggingface.families.mapping import Fields, Keys, Link


def _read_layers(fields: Fields) -> Keys:
    """Returns the keys for the dense layers. The class does not read first_k_dense_replace."""
    routed = read_mlp_layer_types(fields) if fields.get("mlp_layer_types") else [n > 0 for n in layers(fields)]
    pattern = "".join("E" if has_experts else "D" for has_experts in routed)
    if "ED" in pattern:
        return {"first_num_dense_layers": 0, "feed_forward_pattern": pattern}
    return {"first_num_dense_layers": pattern.count("D")}


FAMILY = replace(
    DEEPSEEK_V3,
    class_name="Glm4MoeLite",
    fixed=DEEPSEEK_V3.fixed | {"decoder_block": "glm4_moe_lite"},
    links=(*DEEPSEEK_V3.links, Link(_read_layers, write_mlp_layer_types)),
    defaults={"rms_norm_eps": 1e-5, "rope_interleave": True, "routed_scaling_factor": 1.8}
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256},
    offered=lambda spec: False,
)
