"""What MaxText and Hugging Face call each of our weights."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from maxtext.errors import InputError
from maxtext.families.tensors import OWN_NAMES as OWN_NAMES
from maxtext.families.tensors import SYNONYMS as SYNONYMS
from maxtext.families.tensors import own_name as own_name
from maxtext.families.tensors import tensor_name
from maxtext.families.tensors import usual_name as usual_name
from maxtext.specs.model import ModelSpec

ROUTER_BIAS = "layers.moe.router.bias"


class Names(NamedTuple):
    maxtext: str
    huggingface: str  # With {layer} and {expert} for the axes on which our weight stacks their tensors, or empty.


def weight_names(model: ModelSpec) -> dict[str, Names]:
    paths = {"embedding": "token_embedder/embedding", "final_norm.scale": "decoder/decoder_norm/scale"}
    if model.embedding_norm:
        paths["embedding_norm.scale"] = "decoder/embedding_norm/scale"
    if not model.tied:
        paths["head"] = "decoder/logits_dense/kernel"
    for part in model.owners:
        for name, path in _part_paths(part, model).items():
            paths[f"layers.{part}.{name}"] = f"decoder/layers/{path}"
    return {name: Names(path, tensor_name(name, model.post_attention_norm) or "") for name, path in paths.items()}


def _part_paths(part: str, model: ModelSpec) -> dict[str, str]:
    if part == "mlp":
        return _mlp_paths("", "mlp", gated=len(model.activations) == 2)
    if part == "moe" and (moe := model.moe):
        paths = {"router.kernel": "moe_block/gate/kernel"}
        for ours, path in (("gate", "wi_0"), ("up", "wi_1"), ("down", "wo")):
            paths[f"experts.{ours}_kernel"] = f"moe_block/{path}"
        if moe.bias:
            paths["router.bias"] = "moe_block/gate/bias"
        for ours in ("latent_down", "latent_up") if moe.latent_dim else ():
            paths[f"{ours}.kernel"] = f"moe_block/{ours}/kernel"
        return paths | (_mlp_paths("shared.", "shared_experts", True) if moe.shared_dim else {})
    if part.endswith("attention"):
        return {name: f"self_attention/{name.replace('.', '/')}" for name in _mixer_weights(part, model)}

    # MaxText calls the first norm after attention "post attention", even when it is the MLP's input norm.
    after_attention = "post_self_attention_layer_norm"
    path = {
        "pre_attention_norm": "pre_self_attention_layer_norm",
        "post_attention_norm": after_attention,
        "pre_mlp_norm": "pre_ffw_norm" if model.post_attention_norm else after_attention,
        "post_mlp_norm": "post_ffw_norm" if model.pre_norm else "post_mlp_layer_norm",
    }[part]
    return {"scale": f"{path}/scale"}


def _mlp_paths(prefix: str, path: str, gated: bool) -> dict[str, str]:
    kernels = {"gate": "wi_0", "up": "wi_1", "down": "wo"} if gated else {"up": "wi", "down": "wo"}
    return {f"{prefix}{ours}.kernel": f"{path}/{w}/kernel" for ours, w in kernels.items()}


def _mixer_weights(part: str, model: ModelSpec) -> list[str]:
    names = [f"{ours}.kernel" for ours in ("query", "key", "value", "out")]
    if part == "delta_attention":
        names += ["query_conv", "key_conv", "value_conv", "beta.kernel"]
        names += ["decay_in.kernel", "decay_out.kernel", "decay_bias", "log_rate"]
        return [*names, "gate_in.kernel", "gate_out.kernel", "gate_bias", "out_norm.scale"]
    if model.qk_norm:
        names += ["query_norm.scale", "key_norm.scale"]
    if model.attention_gate:
        names.append("gate.kernel")
    return names + (["softmax_scale"] if model.scalable_softmax else [])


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
