"""What MaxText and Hugging Face call each of our weights."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from maxtext.errors import InputError
from maxtext.specs.model import ModelSpec

ROUTER_BIAS = "layers.moe.router.bias"
# Tensors that one Hugging Face model_type names differently from the rest.
OWN_NAMES = {
    "mixtral": {"block_sparse_moe": "mlp", ".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."},
    "olmo3moe": {"mlp.router.gate.": "mlp.gate.", "pre_attention_layernorm": "input_layernorm"},
}
SYNONYMS = {own: usual for names in OWN_NAMES.values() for own, usual in names.items()}


class Names(NamedTuple):
    maxtext: str
    huggingface: str  # With {layer} and {expert} for the axes on which our weight stacks their tensors.


def usual_name(tensor: str) -> str:
    for synonym, usual in SYNONYMS.items():
        tensor = tensor.replace(synonym, usual)
    return tensor


def own_name(tensor: str, model_type: str) -> str:
    for own, usual in OWN_NAMES.get(model_type, {}).items():
        tensor = tensor.replace(usual, own)
    return tensor


def weight_names(model: ModelSpec) -> dict[str, Names]:
    names = {
        "embedding": Names("token_embedder/embedding", "model.embed_tokens.weight"),
        "final_norm.scale": Names("decoder/decoder_norm/scale", "model.norm.weight"),
    }
    if model.embedding_norm:
        names["embedding_norm.scale"] = Names("decoder/embedding_norm/scale", "model.embed_norm.weight")
    if not model.tied:
        names["head"] = Names("decoder/logits_dense/kernel", "lm_head.weight")
    for part in model.owners:
        for name, (path, tensor) in _part_names(part, model).items():
            names[f"layers.{part}.{name}"] = Names(f"decoder/layers/{path}", f"model.layers.{{layer}}.{tensor}")
    return names


def _part_names(part: str, model: ModelSpec) -> dict[str, tuple[str, str]]:
    if part == "mlp":
        return _mlp_names("", "mlp", "mlp", gated=len(model.activations) == 2)
    if part == "moe" and (moe := model.moe):
        names = {"router.kernel": ("moe_block/gate/kernel", "mlp.gate.weight")}
        for ours, path in (("gate", "wi_0"), ("up", "wi_1"), ("down", "wo")):
            names[f"experts.{ours}_kernel"] = f"moe_block/{path}", f"mlp.experts.{{expert}}.{ours}_proj.weight"
        if moe.bias:
            names["router.bias"] = "moe_block/gate/bias", "mlp.gate.e_score_correction_bias"
        for ours in ("latent_down", "latent_up") if moe.latent_dim else ():
            names[f"{ours}.kernel"] = f"moe_block/{ours}/kernel", f"mlp.{ours}_proj.weight"
        return names | (_mlp_names("shared.", "shared_experts", "mlp.shared_expert", True) if moe.shared_dim else {})
    if part.endswith("attention"):
        tensors = _mixer_tensors(part, model).items()
        return {name: (f"self_attention/{name.replace('.', '/')}", f"self_attn.{tensor}") for name, tensor in tensors}

    # Both call the first norm after attention "post attention", even when it is the MLP's input norm.
    after_attention = "post_self_attention_layer_norm", "post_attention_layernorm"
    path, module = {
        "pre_attention_norm": ("pre_self_attention_layer_norm", "input_layernorm"),
        "post_attention_norm": after_attention,
        "pre_mlp_norm": ("pre_ffw_norm", "pre_feedforward_layernorm") if model.post_attention_norm else after_attention,
        "post_mlp_norm": ("post_ffw_norm" if model.pre_norm else "post_mlp_layer_norm", "post_feedforward_layernorm"),
    }[part]
    return {"scale": (f"{path}/scale", f"{module}.weight")}


def _mlp_names(prefix: str, path: str, module: str, gated: bool) -> dict[str, tuple[str, str]]:
    kernels = {"gate": "wi_0", "up": "wi_1", "down": "wo"} if gated else {"up": "wi", "down": "wo"}
    return {
        f"{prefix}{ours}.kernel": (f"{path}/{w}/kernel", f"{module}.{ours}_proj.weight") for ours, w in kernels.items()
    }


def _mixer_tensors(part: str, model: ModelSpec) -> dict[str, str]:
    names = {f"{ours}.kernel": f"{ours[0]}_proj.weight" for ours in ("query", "key", "value", "out")}
    if part == "delta_attention":
        return names | {
            **{f"{ours}_conv": f"{ours[0]}_conv1d.weight" for ours in ("query", "key", "value")},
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
    if model.qk_norm:
        names |= {"query_norm.scale": "q_norm.weight", "key_norm.scale": "k_norm.weight"}
    if model.attention_gate:
        names["gate.kernel"] = "g_proj.weight"
    return names | ({"softmax_scale": "ssmax_scale"} if model.scalable_softmax else {})


def _spellings(path: str) -> tuple[str, ...]:
    """With and without the root, and with the name that MaxText's Mixtral gives its experts."""
    return path, f"params/{path}", path.replace("moe_block", "MoeBlock_0")


def undecayed(model: ModelSpec, patterns: Sequence[str]) -> frozenset[str]:
    """The weights that `adamw_mask` exempts."""
    paths = {name: names.maxtext for name, names in weight_names(model).items()}
    exempt: set[str] = set()
    for pattern in patterns:
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise InputError(f"adamw_mask: {pattern!r} is not a regular expression ({error}). Try '.*norm'.") from error
        matches = {name for name, path in paths.items() if any(map(search, _spellings(path)))}
        if not matches:
            raise InputError(f"adamw_mask: {pattern!r} matches no weight. The paths are: {', '.join(paths.values())}.")
        exempt |= matches
    return frozenset(exempt)
