"""Says how experts that compute the same function come from a dense MLP, or from fewer experts."""

import math
from dataclasses import fields
from typing import NamedTuple

from maxtext.errors import InputError
from maxtext.layers.moe.keys import HASH_MOE, MoeSpec
from maxtext.layers.moe.spec import MixtureOfExperts
from maxtext.layers.stacks import stacks
from maxtext.specs.model import ModelSpec

SCORE_AT_ZERO = {"sigmoid": 0.5, "sqrtsoftplus": math.sqrt(math.log(2))}
# Scales a router down until its scores are equal to five digits, and yet far enough apart in float32 to rank experts.
FLAT_ROUTER = 1e-5
# The keys of the fields that more experts leave as they are.
FIELD_KEYS = {
    "mlp_dim": "base_moe_mlp_dim",
    "shared_dim": "shared_experts or base_shared_mlp_dim",
    "latent_dim": "moe_latent_dim",
    "score_function": "routed_score_func",
    "normalize": "norm_topk_prob",
    "bias": "routed_bias or routed_bias_form",
    "router": "router_type",
    "logit_bias": "routed_bias or routed_bias_form",
    "groups": "n_routing_groups or topk_routing_group",
    "weights_on_input": "routed_weights_on_input",
    "beside_mlp": "moe_beside_mlp",
    "shared_gate": "shared_expert_gate",
    "latent_bias": "moe_latent_bias",
    "expert_biases": "routed_mlp_bias",
}


class Derivation(NamedTuple):
    """How one weight of the grown model comes from the source's."""

    source: str = ""  # The name of the source's weight. Without one, the values are drawn as for a new model.
    factor: float = 1.0
    copies: int = 1  # They lie one after another along `axis`, which is a new axis if the source lacks one.
    axis: int = 1
    uneven: bool = False  # Whether the copies differ, by amounts that cancel in their sum.


def derivations(old: ModelSpec, new: ModelSpec) -> dict[str, Derivation]:
    """Returns the weights of the experts and their routers that are not simply the source's or newly drawn."""
    if not new.moe or new.moe == old.moe:
        return {}
    if (router := new.moe.router.kind).module:
        raise InputError(f"grow cannot tell how {router} weighs the experts. It needs router_type=linear or normed.")
    found: dict[str, Derivation] = {}
    for stack, part in stacks(new).items():
        if isinstance(part, MixtureOfExperts):
            own = _from_fewer(old, part) if old.moe else _from_dense(old, part)
            found |= {f"layers.{stack}.{name}": each for name, each in own.items()}
    return found


def _from_dense(old: ModelSpec, part: MixtureOfExperts) -> dict[str, Derivation]:
    """Makes each routed expert a copy of the MLP, or else the shared expert. The other of the two starts silent."""
    moe, dense = part.moe, stacks(old)["mlp"].entries
    found = dict.fromkeys(part.neutral_weights(), Derivation(factor=0))
    if moe.mlp_dim == old.mlp_dim and not moe.latent_dim and moe.expert_biases == old.mlp_options.bias:
        # Unless a token's routing weights only scale outputs and have a fixed sum, each must be a constant.
        if not moe.normalize or (moe.weights_on_input and moe.top_k > 1):
            found["router.kernel"] = Derivation(factor=FLAT_ROUTER)
        score = 1 / moe.top_k if moe.normalize else SCORE_AT_ZERO.get(moe.score_function, 1 / moe.experts)
        for name in dense:
            own = f"experts.{name.replace('.', '_')}"
            found[own] = Derivation(f"layers.mlp.{name}", _factor(moe, own, moe.top_k, score * moe.scale), moe.experts)
    elif moe.shared_dim == old.mlp_dim:
        for name in dense:
            halved = moe.shared_gate and name.startswith("down.")
            found[f"shared.{name}"] = Derivation(f"layers.mlp.{name}", 2 if halved else 1)
        found |= {"shared_gate": Derivation(factor=0)} if moe.shared_gate else {}
    else:
        raise InputError(
            f"No expert can hold the dense MLP of {old.mlp_dim} units. Leave base_moe_mlp_dim, moe_latent_dim and "
            "routed_mlp_bias at -1, 0 and true. For other routed experts, let a shared one hold it: shared_experts=1, "
            "with the source's base_mlp_dim as base_shared_mlp_dim."
        )
    return found


def _from_fewer(old: ModelSpec, part: MixtureOfExperts) -> dict[str, Derivation]:
    """Repeats each expert and its column of the router, so that a token chooses all copies of its old experts."""
    assert old.moe and part.model.moe
    moe, copies = part.model.moe, _copies(old, part.model.moe)
    diluted = moe.normalize or moe.score_function == "softmax"
    ratio = moe.scale / old.moe.scale / (copies if diluted else 1)  # Of a copy's routing weight to the old one.
    found = {}
    for name, entry in part.entries.items():
        source, dimensions = f"layers.moe.{name}", list(entry.sizes)
        if name.startswith("experts."):
            # Copies that get the same tokens would get the same updates for ever, if they were equal.
            uneven = copies > 1 and name == "experts.down_kernel"
            found[name] = Derivation(source, _factor(moe, name, copies, ratio), copies, uneven=uneven)
        elif name.startswith("router.") and "choice" in dimensions:
            # The bias on the choice is added to the scores, which a softmax shares out between the copies.
            factor = 1 / copies if name == "router.bias" and moe.score_function == "softmax" else 1
            found[name] = Derivation(source, factor, copies, axis=1 + dimensions.index("choice"))
    return found


def _copies(old: ModelSpec, moe: MoeSpec) -> int:
    """Returns the number of copies of each expert, and refuses routing under which they would change the function."""
    assert old.moe
    before = old.moe
    for field in fields(moe):
        if field.name in FIELD_KEYS and getattr(moe, field.name) != getattr(before, field.name):
            raise InputError(f"The source has experts, so another {FIELD_KEYS[field.name]} would change its function.")
    copies = max(-(-moe.experts // before.experts), 1)
    if (moe.experts, moe.top_k) != (copies * before.experts, copies * before.top_k):
        copies = max(copies, 2)
        raise InputError(
            f"The source takes {before.top_k} of {before.experts} experts, and keeps its function only if both grow "
            f"by one whole factor. Use num_experts={copies * before.experts} "
            f"num_experts_per_tok={copies * before.top_k}."
        )
    limits = {
        "n_routing_groups": moe.groups,
        "first_num_hash_layers": HASH_MOE in old.owners,
        "emo_max_document_expert_pool": old.routing.pools,
    }
    if key := next((key for key, present in limits.items() if present), None):
        raise InputError(f"With the source's {key}, a token would choose other experts. Only layers can be added.")
    return copies


def _factor(moe: MoeSpec, name: str, count: int, weight: float) -> float:
    """Returns the factor on an expert's weight with which `count` copies, each of this routing weight, sum to one."""
    if name.startswith("experts.down_"):
        return 1 / count if moe.weights_on_input else 1 / (count * weight)
    return 1 / weight if moe.weights_on_input and name.endswith("_kernel") else 1
