"""The mapping for Nemotron-H and Nemotron 3, in which each layer is Mamba-2, attention, an MLP or experts alone."""

from typing import Any

from maxtext.convert.huggingface.families import mamba
from maxtext.convert.huggingface.families.links import ACTIVATIONS, MLP_BIAS, SIZES, experts, grouped_routing
from maxtext.convert.huggingface.families.mapping import Family, Fields, Keys, Link, choose, same

# For each sign of hybrid_override_pattern, the layer's letters in attention_pattern and feed_forward_pattern.
_LETTERS = {"M": "M-", "*": "G-", "-": "-D", "E": "-E"}
_SIGNS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
_ACTIVATIONS = {"relu2": "relu2"} | ACTIVATIONS
_EXPERTS = (
    *experts("n_routed_experts", "moe_intermediate_size"),
    *grouped_routing()[1:],  # There is one shared expert, whatever n_shared_experts says.
    same("moe_shared_expert_intermediate_size", "base_shared_mlp_dim", 7688, lambda _, spec: spec.moe.shared_dim or 1),
    same("moe_latent_size", "moe_latent_dim", 0, lambda config, spec: config.moe_latent_dim or None),
)


def _signs(fields: Fields) -> str:
    """Returns the kinds of the layers, from transformers' list or else from the publisher's pattern."""
    if kinds := fields.get("layers_block_type") or fields.get("layer_types"):
        return "".join(choose("layers_block_type", kind, _SIGNS) for kind in kinds)
    return fields.get("hybrid_override_pattern", "ME*-")


def _read_layers(fields: Fields) -> Keys:
    """Returns the keys that depend on the kinds of the layers, whose number overrides num_hidden_layers."""
    signs = _signs(fields)
    letters = "".join(choose("hybrid_override_pattern", sign, _LETTERS) for sign in signs)
    fields |= {"num_hidden_layers": len(signs), "rms_norm_eps": fields["layer_norm_epsilon"]}
    keys = {"attention_pattern": letters[::2], "feed_forward_pattern": letters[1::2]}
    for link in (*SIZES, *(_EXPERTS if "E" in signs else ())):
        keys |= link.read(fields)
    return keys | ({"moe_latent_bias": bool(fields.get("mlp_bias"))} if "E" in signs else {})


def _write_layers(config: Any, spec: Any) -> Fields:
    """Returns the publisher's form, which transformers and the servers all read."""
    signs = {letters: sign for sign, letters in _LETTERS.items()}
    pairs = zip(config.layer_pattern.replace("L", "G"), config.feed_forward_letters, strict=True)
    fields: Fields = {"hybrid_override_pattern": "".join(signs.get(mixer + block, "?") for mixer, block in pairs)}
    for link in (*SIZES, *(_EXPERTS if spec.moe else ())):
        fields |= link.write(config, spec)
    fields["layer_norm_epsilon"] = fields.pop("rms_norm_eps")
    return fields | ({"n_shared_experts": 1} if spec.moe else {})


def _read_activations(fields: Fields) -> Keys:
    choose("mamba_hidden_act", fields.get("mamba_hidden_act", "silu"), dict.fromkeys(("silu", "swish")))
    return {"mlp_activations": [choose("mlp_hidden_act", fields.get("mlp_hidden_act", "relu2"), _ACTIVATIONS)]}


def _write_activations(config: Any, spec: Any) -> Fields:
    name = next((theirs for theirs, ours in _ACTIVATIONS.items() if ours == spec.activations[0]), "relu2")
    return {"mlp_hidden_act": name, "mamba_hidden_act": "silu"}


def _mamba_field(name: str, older: str, key: str, default: Any) -> Link:
    """Returns the link for a field that an older name overrides."""
    return Link(same(f"{older} {name}", key, default).read, same(name, key).write)


def _mlp_tensors(ours: str, theirs: str) -> dict[str, str]:
    return {
        f"{ours}.{name}.{array}": f"{theirs}.{name}_proj.{tensor}"
        for name in ("up", "down")
        for array, tensor in (("kernel", "weight"), ("bias", "bias"))
    }


FAMILY = Family(
    "NemotronH",
    # The class never ties its output matrix, and its attention has no biases, window or RoPE, whatever the fields say.
    {"decoder_block": "nemotron_h", "logits_via_embedding": False},
    (
        Link(_read_layers, _write_layers),
        Link(_read_activations, _write_activations),
        *MLP_BIAS,
        same("mamba_num_heads", "mamba_num_heads", 128, lambda config, spec: config.mamba_heads),
        same("mamba_head_dim", "mamba_head_dim", 64),
        same("ssm_state_size", "mamba_state_dim", 128),
        same("use_bias", "mamba_projection_bias", False),
        _mamba_field("n_groups", "mamba_n_groups", "mamba_num_groups", 8),
        _mamba_field("conv_kernel", "mamba_d_conv", "mamba_conv_taps", 4),
        _mamba_field("use_conv_bias", "mamba_conv_bias", "mamba_conv_bias", True),
        mamba.STEP_LIMITS,
        mamba.chunk_size("chunk_size"),
    ),
    defaults={"layer_norm_epsilon": 1e-5, "head_dim": 128, "num_key_value_heads": 8, "intermediate_size": 21504}
    | {"moe_intermediate_size": 7688, "num_local_experts": 8, "num_experts_per_tok": 2},
    weights={
        "embedding": "model.embeddings.weight",
        "final_norm.scale": "model.norm_f.weight",
        "pre_attention_norm.scale": "norm.weight",
        "pre_mlp_norm.scale": "norm.weight",
        **mamba.tensors("mixer"),
        **{f"attention.{name}.kernel": f"mixer.{name[0]}_proj.weight" for name in ("query", "key", "value", "out")},
        **_mlp_tensors("mlp", "mixer"),
        **_mlp_tensors("moe.shared", "mixer.shared_experts"),
        **{f"moe.experts.{name}_kernel": f"mixer.experts.{{expert}}.{name}_proj.weight" for name in ("up", "down")},
        "moe.router.kernel": "mixer.gate.weight",
        "moe.router.bias": "mixer.gate.e_score_correction_bias",
        "moe.latent_down.kernel": "mixer.fc1_latent_proj.weight",
        "moe.latent_down.bias": "mixer.fc1_latent_proj.bias",
        "moe.latent_up.kernel": "mixer.fc2_latent_proj.weight",
        "moe.latent_up.bias": "mixer.fc2_latent_proj.bias",
    },
    joined=lambda spec: mamba.joined("mixer"),
    in_memory_names={"model.": "backbone."},
    module_names={"backbone.": "model."},
    without_peft=("mamba.out.",),
    routed=None,
    offered=lambda spec: all(len(layer.sublayers) == 1 for layer in spec.layers),
)
