"""The mapping for Granite 4.0: Mamba-2 or attention in each layer, and then an MLP with or without experts."""

from typing import Any

from maxtext.convert.huggingface.families import mamba
from maxtext.convert.huggingface.families.links import (
    ATTENTION_BIAS,
    GRANITE_MULTIPLIERS,
    ONLY_SILU,
    SIZES,
    by_layer,
)
from maxtext.convert.huggingface.families.mapping import Family, Fields, Joined, Keys, Link, choose, same
from maxtext.convert.huggingface.families.ropes import rope
from maxtext.errors import InputError

_LETTERS = {"mamba": "M", "attention": "G", "linear_attention": "M", "full_attention": "G"}
_ROPE = rope()


def _read_layers(fields: Fields) -> Keys:
    name = next((name for name in ("layer_types", "layers_block_type") if fields.get(name)), None)
    pattern = "".join(choose(name, kind, _LETTERS) for kind in by_layer(fields, name)) if name else "M"
    has_rope = fields.get("position_embedding_type") == "rope"
    return {"attention_pattern": pattern} | (_ROPE.read(fields) if has_rope else {"rope_type": "nope"})


def _write_layers(config: Any, spec: Any) -> Fields:
    kinds = ["mamba" if letter == "M" else "attention" for letter in config.layer_pattern]
    ropes = _ROPE.write(config, spec)
    return {"layer_types": kinds, "position_embedding_type": "rope" if ropes else "nope"} | ropes


def _read_heads(fields: Fields) -> Keys:
    """Returns the keys of Mamba-2's heads, which together are mamba_expand times as wide as the model."""
    heads, width = fields["mamba_n_heads"], fields["mamba_expand"] * fields["hidden_size"]
    size = width // heads if fields["mamba_d_head"] == "auto" else fields["mamba_d_head"]
    if heads * size != width:
        raise InputError(f"mamba_n_heads={heads} x mamba_d_head={size} must be mamba_expand x hidden_size, {width}.")
    return {"mamba_num_heads": heads, "mamba_head_dim": size}


def _write_heads(config: Any, spec: Any) -> Fields:
    """Returns sizes that the class accepts. They read back as another model unless ours are such."""
    heads = config.mamba_heads if "mamba" in spec.owners else config.mamba_num_groups
    expand, uneven = divmod(heads * config.mamba_head_dim, spec.emb_dim)
    expand, size = (heads, spec.emb_dim) if uneven else (expand, config.mamba_head_dim)
    return {"mamba_n_heads": heads, "mamba_d_head": size, "mamba_expand": expand}


def _read_feed_forward(fields: Fields) -> Keys:
    """Returns the keys of the MLP that every layer has, which beside experts is a shared expert."""
    count, shared = fields["num_local_experts"], fields["shared_intermediate_size"]
    if count == 1 or not shared:
        name = "num_local_experts" if shared else "shared_intermediate_size"
        raise InputError(f"{name}={fields[name]} is not supported.")
    if not count:
        return {"base_mlp_dim": shared}
    keys = {"num_experts": count, "num_experts_per_tok": fields["num_experts_per_tok"]}
    return keys | {"base_moe_mlp_dim": fields["intermediate_size"], "base_shared_mlp_dim": shared}


def _write_feed_forward(config: Any, spec: Any) -> Fields:
    if not (moe := spec.moe):
        return {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": config.mlp_dim}
    fields = {"num_local_experts": moe.experts, "num_experts_per_tok": moe.top_k}
    return fields | {"intermediate_size": moe.mlp_dim, "shared_intermediate_size": moe.shared_dim or 1}


_MLPS = ("mlp", "moe.shared")
FAMILY = Family(
    "GraniteMoeHybrid",
    {"decoder_block": "granite_hybrid"},
    (
        *SIZES,
        ONLY_SILU,
        *ATTENTION_BIAS,
        *GRANITE_MULTIPLIERS,
        Link(_read_layers, _write_layers),
        Link(_read_feed_forward, _write_feed_forward),
        Link(_read_heads, _write_heads),
        same("mamba_d_state", "mamba_state_dim", 256),
        same("mamba_n_groups", "mamba_num_groups", 1),
        same("mamba_d_conv", "mamba_conv_taps", 4),
        same("mamba_conv_bias", "mamba_conv_bias", True),
        same("mamba_proj_bias", "mamba_projection_bias", False),
        mamba.STEP_LIMITS,
        mamba.chunk_size("mamba_chunk_size"),
    ),
    defaults={"mamba_n_heads": 128, "mamba_d_head": "auto", "mamba_expand": 2}
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024},
    tensors={"block_sparse_moe.experts": "mlp.experts"},
    weights=mamba.tensors("mamba")
    | {f"{mlp}.down.kernel": "shared_mlp.output_linear.weight" for mlp in _MLPS}
    | {"moe.router.kernel": "block_sparse_moe.router.weight"},
    joined=lambda spec: [
        *mamba.joined("mamba"),
        *(Joined("shared_mlp.input_linear.weight", (f"{mlp}.gate.kernel", f"{mlp}.up.kernel")) for mlp in _MLPS),
    ],
    in_memory_names={
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.weight": "router.layer.weight",
    },
    module_names={f"moe.{name}_linear": f"moe.experts.{name}" for name in ("input", "output")},
    fused="rows",
    routed=None,
    offered=lambda spec: "mamba" in spec.owners,
)
