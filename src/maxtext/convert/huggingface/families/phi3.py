"""The mapping for Phi-3 and Phi-4, whose class joins the projections of one input in one tensor."""

from maxtext.convert.huggingface.families.links import SIZES, activation, windows
from maxtext.convert.huggingface.families.mapping import Family, Fields, Joined, Keys, Link
from maxtext.convert.huggingface.families.ropes import rope
from maxtext.errors import InputError

_ROPE = rope(partial=True)


def _read_rope(fields: Fields) -> Keys:
    """Returns the RoPE keys. The class takes any scaling to be LongRoPE."""
    scaling = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if (kind := scaling.get("rope_type") or scaling.get("type") or "default") != "default":
        raise InputError(f"rope_type={kind} is not supported. Phi-3 reads it as LongRoPE, which is not built.")
    return _ROPE.read(fields)


FAMILY = Family(
    "Phi3",
    {"decoder_block": "phi3"},
    (*SIZES, activation(), Link(_read_rope, _ROPE.write), windows("sliding_window")),
    defaults={"rms_norm_eps": 1e-5, "pattern": "L"},
    refused=("resid_pdrop", "embd_pdrop"),
    offered=lambda spec: False,
    joined=lambda spec: (
        Joined("self_attn.qkv_proj.weight", tuple(f"attention.{name}.kernel" for name in ("query", "key", "value"))),
        Joined("mlp.gate_up_proj.weight", ("mlp.gate.kernel", "mlp.up.kernel")),
    ),
)
