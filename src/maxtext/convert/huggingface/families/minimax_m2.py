"""The mapping for MiniMax M2 and M2.5."""

from maxtext.convert.huggingface.families.links import SIZES, activation, experts, windows
from maxtext.convert.huggingface.families.mapping import Family, Fields, Keys, Link
from maxtext.convert.huggingface.families.ropes import rope
from maxtext.errors import InputError

_ROPE = rope(partial=True)
# The publisher's own code reads these fields. transformers' class computes only these values.
_ONLY = {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "scoring_func": "sigmoid"}


def _read(fields: Fields) -> Keys:
    """Returns the RoPE keys. Published files give the rotated part of a head as rotary_dim."""
    for name, value in _ONLY.items():
        if fields.get(name, value) != value:
            raise InputError(f"{name}={fields[name]} is not supported.")
    share = {"partial_rotary_factor": fields["rotary_dim"] / fields["head_dim"]} if fields.get("rotary_dim") else {}
    return _ROPE.read(share | fields)


FAMILY = Family(
    "MiniMaxM2",
    {"decoder_block": "minimax_m2"},
    (*SIZES, activation(), windows(), Link(_read, _ROPE.write), *experts("num_local_experts", "intermediate_size")),
    defaults={"head_dim": 128, "num_key_value_heads": 8, "rope_theta": 5e6},
    tensors={"block_sparse_moe": "mlp", ".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."},
    weights={"moe.router.bias": "block_sparse_moe.e_score_correction_bias"},
    in_memory_names={".mlp.e_score": ".block_sparse_moe.e_score"},
    module_names={".block_sparse_moe.": ".mlp."},
    refused=("shared_intermediate_size",),
    offered=lambda spec: False,
    routed=True,
)
