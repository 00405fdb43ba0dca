"""What each remat_policy keeps of a layer's forward pass. Everything else is computed again in the backward pass."""

from dataclasses import dataclass

from maxtext.configs.schema import RematKeys

_QKV = ("query_proj", "key_proj", "value_proj")
_MLP_IN = ("mlpwi_0", "mlpwi_1")
_PROJECTIONS = (*_QKV, "out_proj", *_MLP_IN, "mlpwo")
# Each token's experts, their logits, and its places in their buffers. Every policy keeps these few numbers: recomputed,
# a near tie could fall the other way, and shift the rows of the activations that were kept.
# Attention's ranges of keys have this name too, so that no layer works them out again.
ROUTES = "routes"


@dataclass(frozen=True)
class RematPolicy:
    """The names of the saved activations. A layer's input stays on the device unless it is named under `host`."""

    device: tuple[str, ...] = ()
    host: tuple[str, ...] = ()


POLICIES = {
    "none": None,  # Keeps whatever the backward pass needs.
    "full": RematPolicy(),
    "minimal": RematPolicy(_PROJECTIONS),
    "minimal_with_context": RematPolicy((*_PROJECTIONS, "context")),
    "minimal_flash": RematPolicy((*_PROJECTIONS, "context")),
    "save_dot_with_context_except_mlp": RematPolicy((*_QKV, "context", "out_proj")),
    "save_dot_except_mlpwi": RematPolicy((*_QKV, "out_proj", "mlpwo")),
    "save_dot_except_mlp": RematPolicy((*_QKV, "out_proj")),
    "save_qkv_proj": RematPolicy(_QKV),
    "save_out_proj": RematPolicy(("out_proj",)),
    "qkv_proj_offloaded": RematPolicy(host=_QKV),
    "minimal_offloaded": RematPolicy(host=_PROJECTIONS),
}

NOTHING_KEPT = dict.fromkeys(RematKeys.model_fields, "remat") | {"decoder_layer_input": "device"}
# The settings that remat_policy=auto tries, over NOTHING_KEPT. Each keeps less, and recomputes more, than the last.
LADDER = (
    {"remat_policy": "minimal_with_context"},
    {"remat_policy": "save_dot_with_context_except_mlp"},
    {"remat_policy": "custom", "context": "device"},
    {"remat_policy": "full"},
)


def policy_of(policy: str, tensors: RematKeys) -> RematPolicy | None:
    """Returns what a remat_policy saves, or None if it recomputes nothing."""
    if policy != "custom":
        return POLICIES[policy]
    places = {name: getattr(tensors, name) for name in ("decoder_layer_input", *_PROJECTIONS, "context")}
    for group, members in (("qkv_proj", _QKV), ("mlpwi", _MLP_IN)):
        places |= {name: getattr(tensors, group) for name in members if places[name] == "remat"}
    return RematPolicy(*(tuple(name for name in places if places[name] == place) for place in ("device", "offload")))
