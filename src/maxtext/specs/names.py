"""What MaxText and Hugging Face call each of our weights."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from maxtext.convert.huggingface.families.tensors import tensor_name
from maxtext.errors import InputError
from maxtext.layers.stacks import all_weights, outer_table, stacks
from maxtext.layers.table import entries
from maxtext.specs.model import ModelSpec

ROUTER_BIAS = "layers.moe.router.bias"
EXPERT_IDS = "layers.hash_moe.router.expert_ids"  # Integers, which are held in float32 and exported as int64.
OUTER_PATHS = {
    "embedding": "token_embedder/embedding",
    "final_norm.scale": "decoder/decoder_norm/scale",
    "head": "decoder/logits_dense/kernel",
}


class Names(NamedTuple):
    maxtext: str
    huggingface: str  # With {layer} and {expert} for the axes on which our weight stacks their tensors, or empty.


def weight_names(model: ModelSpec) -> dict[str, Names]:
    """Returns MaxText's and Hugging Face's name for each of a model's weights."""
    paths = {
        name: OUTER_PATHS.get(name, f"decoder/{name.replace('.', '/')}") for name, _ in entries(outer_table(model))
    }
    for stack, part in stacks(model).items():
        for weight in part.entries:
            path = f"{_norm_path(stack, model)}/{weight}" if stack in model.norms else part.maxtext_path(weight)
            paths[f"layers.{stack}.{weight}"] = f"decoder/layers/{path}"
    both = not set(model.owners.get("post_attention_norm", ())).isdisjoint(model.owners.get("pre_mlp_norm", ()))
    return {name: Names(path, tensor_name(name, both) or "") for name, path in paths.items()}


def _norm_path(stack: str, model: ModelSpec) -> str:
    # MaxText calls the first norm after attention "post attention", even when it is the MLP's input norm.
    after_attention = "post_self_attention_layer_norm"
    return {
        "pre_attention_norm": "pre_self_attention_layer_norm",
        "post_attention_norm": after_attention,
        "pre_mlp_norm": "pre_ffw_norm" if model.post_attention_norm else after_attention,
        "post_mlp_norm": "post_ffw_norm" if model.pre_norm else "post_mlp_layer_norm",
    }[stack]


def _spellings(path: str, key: str, pattern: str, version: int) -> tuple[str, ...]:
    """Returns a path with and without its root, and with the name that MaxText's Mixtral gives its experts.

    A pattern that rules paths out gets only the spelling that it uses, as they would match under another.
    """
    mixtral = path.replace("moe_block", "MoeBlock_0")
    if version == 1:
        rules_out, rooted = key != "adamw_mask" and re.search(r"\(\?<?!", pattern), "params/" in pattern
    else:
        rules_out, rooted = re.search(r"\(\?<?!|\^\(*\[\^", pattern), "params" in pattern
    if rules_out:
        spelled = mixtral if "MoeBlock_0" in pattern else path
        return (f"params/{spelled}" if rooted else spelled,)
    return path, f"params/{path}", mixtral


def matching(model: ModelSpec, key: str, patterns: Iterable[str], version: int = 2) -> frozenset[str]:
    """Returns the weights in whose MaxText path one of the patterns is found. Each must find some.

    `version` is the value of weight_patterns_version.
    """
    paths, found = {name: names.maxtext for name, names in weight_names(model).items()}, set()
    for pattern in patterns:
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise InputError(f"{key}: {pattern!r} is not a regular expression ({error}). Try '.*norm'.") from error
        matches = {name for name, path in paths.items() if any(map(search, _spellings(path, key, pattern, version)))}
        if not matches:
            raise InputError(f"{key}: {pattern!r} matches no weight. The paths are: {', '.join(paths.values())}.")
        found |= matches
    return frozenset(found)


def undecayed(model: ModelSpec, patterns: Sequence[str], version: int = 2) -> frozenset[str]:
    """Returns the weights that `adamw_mask` exempts, and those that are never trained."""
    untrained = {name for name, (entry, _) in all_weights(model).items() if not entry.trained}
    return matching(model, "adamw_mask", patterns, version) | untrained
