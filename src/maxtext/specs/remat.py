"""What each remat_policy keeps of a layer's forward pass. Everything else is computed again in the backward pass."""

from dataclasses import dataclass

from maxtext.configs.schema import KeptTensors

_QKV = ("query_proj", "key_proj", "value_proj")
_MLP_IN = ("mlpwi_0", "mlpwi_1")
_PROJECTIONS = (*_QKV, "out_proj", *_MLP_IN, "mlpwo")
# Each token's experts, their logits, and its places in their buffers. Every policy keeps these few numbers: recomputed,
# a near tie could fall the other way, and shift the rows of the activations that were kept.
# Attention's ranges of keys have this name too, so that no layer works them out again.
ROUTES = "routes"


@dataclass(frozen=True)
class Kept:
    """Tensor names. A layer's input stays on the device unless it is named under `host`."""

    device: tuple[str, ...] = ()
    host: tuple[str, ...] = ()


POLICIES = {
    "none": None,  # Keeps whatever the backward pass needs.
    "full": Kept(),
    "minimal": Kept(_PROJECTIONS),
    "minimal_with_context": Kept((*_PROJECTIONS, "context")),
    "minimal_flash": Kept((*_PROJECTIONS, "context")),
    "save_dot_with_context_except_mlp": Kept((*_QKV, "context", "out_proj")),
    "save_dot_except_mlpwi": Kept((*_QKV, "out_proj", "mlpwo")),
    "save_dot_except_mlp": Kept((*_QKV, "out_proj")),
    "save_qkv_proj": Kept(_QKV),
    "save_out_proj": Kept(("out_proj",)),
    "qkv_proj_offloaded": Kept(host=_QKV),
    "minimal_offloaded": Kept(host=_PROJECTIONS),
}

NOTHING_KEPT = dict.fromkeys(KeptTensors.model_fields, "remat") | {"decoder_layer_input": "device"}
# The settings that remat_policy=auto tries, over NOTHING_KEPT. Each keeps less, and recomputes more, than the last.
LADDER = (
    {"remat_policy": "minimal_with_context"},
    {"remat_policy": "save_dot_with_context_except_mlp"},
    {"remat_policy": "custom", "context": "device"},
    {"remat_policy": "full"},
)


def kept(policy: str, tensors: KeptTensors) -> Kept | None:
    if policy != "custom":
        return POLICIES[policy]
    places = {name: getattr(tensors, name) for name in ("decoder_layer_input", *_PROJECTIONS, "context")}
    for group, members in (("qkv_proj", _QKV), ("mlpwi", _MLP_IN)):
        places |= {name: getattr(tensors, group) for name in members if places[name] == "remat"}
    return Kept(*(tuple(name for name in places if places[name] == place) for place in ("device", "offload")))
