"""What MaxText and Hugging Face call each of our weights."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from maxtext.errors import InputError
from maxtext.specs.model import ModelSpec


class Names(NamedTuple):
    maxtext: str
    huggingface: str  # With {layer} where our weight stacks all layers on its first axis.


def weight_names(model: ModelSpec) -> dict[str, Names]:
    in_layer = {
        "attention.query.kernel": ("self_attention/query/kernel", "self_attn.q_proj"),
        "attention.key.kernel": ("self_attention/key/kernel", "self_attn.k_proj"),
        "attention.value.kernel": ("self_attention/value/kernel", "self_attn.v_proj"),
        "attention.out.kernel": ("self_attention/out/kernel", "self_attn.o_proj"),
        "mlp.down.kernel": ("mlp/wo/kernel", "mlp.down_proj"),
    }
    if len(model.activations) == 2:
        in_layer["mlp.gate.kernel"] = ("mlp/wi_0/kernel", "mlp.gate_proj")
        in_layer["mlp.up.kernel"] = ("mlp/wi_1/kernel", "mlp.up_proj")
    else:
        in_layer["mlp.up.kernel"] = ("mlp/wi/kernel", "mlp.up_proj")
    if model.qk_norm:
        in_layer["attention.query_norm.scale"] = ("self_attention/query_norm/scale", "self_attn.q_norm")
        in_layer["attention.key_norm.scale"] = ("self_attention/key_norm/scale", "self_attn.k_norm")
    # Both call the first norm after attention "post attention", even when it is the MLP's input norm.
    after_attention = ("post_self_attention_layer_norm/scale", "post_attention_layernorm")
    if model.pre_norm:
        in_layer["pre_attention_norm.scale"] = ("pre_self_attention_layer_norm/scale", "input_layernorm")
        before_mlp = ("pre_ffw_norm/scale", "pre_feedforward_layernorm")
        in_layer["pre_mlp_norm.scale"] = before_mlp if model.post_attention_norm else after_attention
    if model.post_attention_norm:
        in_layer["post_attention_norm.scale"] = after_attention
    if model.post_mlp_norm:
        path = "post_ffw_norm/scale" if model.pre_norm else "post_mlp_layer_norm/scale"
        in_layer["post_mlp_norm.scale"] = (path, "post_feedforward_layernorm")

    names = {
        "embedding": Names("token_embedder/embedding", "model.embed_tokens.weight"),
        "final_norm.scale": Names("decoder/decoder_norm/scale", "model.norm.weight"),
    }
    if not model.tied:
        names["head"] = Names("decoder/logits_dense/kernel", "lm_head.weight")
    for name, (path, module) in in_layer.items():
        names[f"layers.{name}"] = Names(f"decoder/layers/{path}", f"model.layers.{{layer}}.{module}.weight")
    return names


def undecayed(model: ModelSpec, patterns: Sequence[str]) -> frozenset[str]:
    """The weights that `adamw_mask` exempts. MaxText's paths are seen with and without a leading params/."""
    paths = {name: names.maxtext for name, names in weight_names(model).items()}
    exempt: set[str] = set()
    for pattern in patterns:
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise InputError(f"adamw_mask: {pattern!r} is not a regular expression ({error}). Try '.*norm'.") from error
        matches = {name for name, path in paths.items() if search(path) or search(f"params/{path}")}
        if not matches:
            raise InputError(f"adamw_mask: {pattern!r} matches no weight. The paths are: {', '.join(paths.values())}.")
        exempt |= matches
    return frozenset(exempt)
