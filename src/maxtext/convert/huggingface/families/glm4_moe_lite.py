"""The mapping for GLM-4.7-Flash, which is DeepSeek V3 with a list of its dense layers."""

from dataclasses import replace
from typing import Any

from maxtext.convert.huggingface.families.deepseek import DEEPSEEK_V3
from maxtext.convert.huggingface.families.links import by_layer, layers
from maxtext.convert.huggingface.families.mapping import Fields, Keys, Link, choose


def _read_layers(fields: Fields) -> Keys:
    """Returns the keys for the dense layers. The class does not read first_k_dense_replace."""
    kinds = (
        by_layer(fields, "mlp_layer_types")
        if fields.get("mlp_layer_types")
        else ["dense", *["sparse"] * len(layers(fields)[1:])]
    )
    pattern = "".join(choose("mlp_layer_types", kind, {"dense": "D", "sparse": "E"}) for kind in kinds)
    if "ED" in pattern:
        return {"first_num_dense_layers": 0, "feed_forward_pattern": pattern}
    return {"first_num_dense_layers": pattern.count("D")}


def _write_layers(config: Any, spec: Any) -> Fields:
    return {"mlp_layer_types": ["sparse" if "moe" in layer.stacks else "dense" for layer in spec.layers]}


FAMILY = replace(
    DEEPSEEK_V3,
    class_name="Glm4MoeLite",
    fixed=DEEPSEEK_V3.fixed | {"decoder_block": "glm4_moe_lite"},
    links=(*DEEPSEEK_V3.links, Link(_read_layers, _write_layers)),
    defaults={"rms_norm_eps": 1e-5, "rope_interleave": True, "routed_scaling_factor": 1.8}
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256},
    offered=lambda spec: False,
)
