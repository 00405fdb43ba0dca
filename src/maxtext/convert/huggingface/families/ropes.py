"""The link for RoPE, whose fields have changed their form between versions of transformers."""

from typing import Any

from maxtext.convert.huggingface.families.mapping import Fields, Keys, Link, choose
from maxtext.errors import InputError
from maxtext.layers.attention.keys import AttentionSpec, Llama3Scaling, RopeSpec, YarnScaling

ROPE_TYPES = {"default": "default", "llama3": "llama3.1", "yarn": "yarn", "linear": "default"}


def rope(parameters: str = "", partial: bool = False, proportional: bool = False) -> Link:
    """Returns the link for RoPE, which writes the form of transformers 4. Version 5 reads that too.

    Some classes also need version 5's `parameters`: "flat" or "by layer". `partial` and `proportional` say whether the
    class has that kind of RoPE on a part of each head.
    """

    def read(fields: Fields) -> Keys:
        return _read(fields, partial, proportional)

    def write(config: Any, spec: Any) -> Fields:
        ropes = ropes_of(spec)
        if not (full := ropes.get(False) or ropes.get(True)):
            return {}
        kinds = {"full_attention": full, "sliding_attention": ropes.get(True) or full}
        by_kind = {kind: {"rope_theta": one.theta, **scaling_fields(one, proportional)} for kind, one in kinds.items()}
        if proportional:
            return {"rope_parameters": by_kind}
        newer = {"": {}, "flat": by_kind["full_attention"], "by layer": by_kind}[parameters]
        fields: Fields = {"rope_theta": full.theta} | ({"partial_rotary_factor": full.partial} if partial else {})
        fields |= {"rope_scaling": scaling_fields(full)} if full.scaling or full.slowdown != 1 else {}
        return fields | ({"rope_parameters": newer} if newer else {})

    return Link(read, write)


def ropes_of(spec: Any) -> dict[bool, RopeSpec]:
    """Returns the model's RoPE specs, keyed by whether a layer has a window."""
    kinds = spec.find_all(AttentionSpec)
    return {bool(kind.window): kind.rope for kind in kinds if kind.rope}


def scaling_fields(rope: RopeSpec, proportional: bool = False) -> Fields:
    """Returns the fields of rope_parameters that give a RoPE's type and its scaling."""
    match rope.scaling:
        case None:
            slowed = {"factor": rope.slowdown} if rope.slowdown != 1 else {}
            if proportional and rope.proportion != 1:
                return {"rope_type": "proportional", "partial_rotary_factor": rope.proportion} | slowed
            return {"rope_type": "linear" if slowed else "default"} | slowed
        case Llama3Scaling(factor, length, low, high):
            own: Fields = {"rope_type": "llama3", "low_freq_factor": low, "high_freq_factor": high}
        case YarnScaling(factor, length, fast, slow, truncate):
            own = {"rope_type": "yarn", "beta_fast": fast, "beta_slow": slow, "truncate": truncate}
            own["attention_factor"] = rope.amplitude
    return own | {"factor": float(factor), "original_max_position_embeddings": length}


def _read(fields: Fields, partial: bool, proportional: bool) -> Keys:
    parameters, older = fields.get("rope_parameters") or {}, fields.get("rope_scaling") or {}
    older = older | ({"rope_type": _type(older)} if older else {})
    if not parameters.keys() & {"full_attention", "sliding_attention"} and "rope_local_base_freq" not in fields:
        return _read_layer_kind(older or parameters, fields, partial, proportional)
    # transformers looks for truncate outside the layers' own parameters.
    outside = {"truncate": parameters.get("truncate", True)}
    full = _read_layer_kind((parameters.get("full_attention") or {}) | older | outside, fields, partial, proportional)
    own = {"rope_theta": fields["rope_local_base_freq"]} if "rope_local_base_freq" in fields else {}
    own |= parameters.get("sliding_attention") or ({} if own else parameters["full_attention"])
    local = _read_layer_kind(own | outside, fields, partial, proportional)
    keys = {"local_rope_max_timescale": local.pop("rope_max_timescale")}
    keys |= {"local_rope_proportion": local.pop("global_rope_proportion", 1)} if proportional else {}
    scaled = local["rope_type"] in ("llama3.1", "yarn") or local["rope_linear_scaling_factor"] != 1
    mixed = keys.get("local_rope_proportion", 1) != 1 and full["rope_type"] != "proportional"
    if mixed or (scaled and not local.items() <= full.items()):
        raise InputError("sliding and full layers with different RoPE scalings are not supported.")
    return full | keys | {"local_rope_scaling": scaled}


def _type(rope: Fields) -> str:
    return rope.get("rope_type") or rope.get("type") or "default"


def _read_layer_kind(rope: Fields, fields: Fields, partial: bool, proportional: bool) -> Keys:
    theirs, share = _type(rope), rope.get("partial_rotary_factor", fields.get("partial_rotary_factor")) or 1
    kind = choose("rope_type", theirs, ROPE_TYPES | ({"proportional": "proportional"} if proportional else {}))
    must_be_one = ["mscale", "mscale_all_dim"]
    if not partial and kind != "proportional":
        must_be_one.append("partial_rotary_factor")
    for field in must_be_one:
        if rope.get(field, fields.get(field)) not in (None, 1):
            raise InputError(f"{field} other than 1 is not supported.")
    keys: Keys = {"rope_type": kind, "rope_max_timescale": rope.get("rope_theta") or fields.get("rope_theta") or 10_000}
    if theirs == "linear":
        keys["rope_linear_scaling_factor"] = rope["factor"]
    else:
        keys["rope_linear_scaling_factor"] = rope.get("factor", 1) if theirs == "proportional" else 1
    keys |= {"partial_rotary_factor": share} if partial else {}
    if proportional and kind in ("default", "proportional"):
        keys |= {"rope_type": "proportional", "global_rope_proportion": share}
    if kind in ("llama3.1", "yarn"):
        length = "original_max_position_embeddings"
        original = fields.get(length) or rope.get(length) or fields["max_position_embeddings"]
        keys |= {"rope_factor": rope["factor"], length: original}
    if kind == "llama3.1":
        keys |= {"rope_low_freq_factor": rope["low_freq_factor"], "rope_high_freq_factor": rope["high_freq_factor"]}
    if kind == "yarn":
        keys |= {
            "beta_fast": rope.get("beta_fast") or 32,
            "beta_slow": rope.get("beta_slow") or 1,
            "rope_truncate": rope.get("truncate", True),
            # Equal mscale and mscale_all_dim cancel.
            "rope_attention_scaling": "attention_factor" in rope or not {"mscale", "mscale_all_dim"} <= set(rope),
            "rope_attention_factor": rope.get("attention_factor"),
        }
    return keys
