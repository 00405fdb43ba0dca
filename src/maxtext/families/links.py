"""The links that several families share."""

from typing import Any

from maxtext.errors import InputError
from maxtext.families.mapping import Fields, Keys, Link, choose, only_written, same
from maxtext.layers.attention.keys import Llama3Scaling, RopeSpec, YarnScaling

# Of the names for one of ours, the first is written.
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "relu": "relu"}
LAYER_TYPES = {"full_attention": "G", "sliding_attention": "L", "linear_attention": "K"}
ROPE_TYPES = {"default": "default", "llama3": "llama3.1", "yarn": "yarn"}


def _longest_row(config: Any, spec: Any) -> Fields:
    scalings = [rope.scaling for rope in _ropes(spec).values() if rope and rope.scaling]
    stretched = [round(scaling.original_length * scaling.factor) for scaling in scalings]
    return {"max_position_embeddings": max([config.max_target_length, *stretched])}


SIZES = (
    same("vocab_size", "vocab_size"),
    same("hidden_size", "base_emb_dim"),
    same("intermediate_size dense_mlp_intermediate_size", "base_mlp_dim"),
    same("num_hidden_layers", "base_num_decoder_layers"),
    same("num_attention_heads", "base_num_query_heads"),
    same("num_key_value_heads", "base_num_kv_heads", lambda fields: fields["num_attention_heads"]),
    same("head_dim", "head_dim", lambda fields: fields["hidden_size"] // fields["num_attention_heads"]),
    same("rms_norm_eps", "normalization_layer_epsilon", 1e-6),
    same("tie_word_embeddings", "logits_via_embedding", False),
    same("initializer_range", "init_std", 0.02, lambda config, spec: min(spec.init_std or 0.02, 1.0)),
    only_written(_longest_row),
)


def activation(name: str = "hidden_act") -> Link:
    def read(fields: Fields) -> Keys:
        theirs = fields.get("hidden_activation") or fields.get("hidden_act", "silu")
        return {"mlp_activations": [choose("hidden_act", theirs, ACTIVATIONS), "linear"]}

    def write(config: Any, spec: Any) -> Fields:
        return {name: next((theirs for theirs, ours in ACTIVATIONS.items() if ours == spec.activations[0]), "silu")}

    return Link(read, write)


def windows(*names: str, letters: str = "GL", unused: int | None = None) -> Link:
    """`names` are the fields that the class obeys. `unused` is the window that it needs even if no layer has one."""

    def write(config: Any, spec: Any) -> Fields:
        pattern = [letter if letter in letters else "G" for letter in config.layer_pattern]
        slides = "L" in pattern if "layer_types" in names else set(pattern) == {"L"}
        types = {letter: name for name, letter in LAYER_TYPES.items()}
        fields = {"layer_types": [types[letter] for letter in pattern], "max_window_layers": 0}
        fields |= {"sliding_window": config.sliding_window_size if slides else unused, "use_sliding_window": slides}
        return {name: fields[name] for name in names}

    return Link(read_windows, write)


def read_windows(fields: Fields) -> Keys:
    pattern = fields.get("pattern", "G")
    if fields.get("layer_types"):
        pattern = "".join(choose("layer_types", kind, LAYER_TYPES) for kind in fields["layer_types"])
    elif fields.get("use_sliding_window"):
        pattern = ("G" * fields.get("max_window_layers", 28)).ljust(fields["num_hidden_layers"], "L")
    window = fields.get("sliding_window") if "L" in pattern else None
    return {"attention_pattern": pattern if window else pattern.replace("L", "G"), "sliding_window_size": window or 0}


def rope(parameters: str = "") -> Link:
    """In the form of transformers 4, which 5 reads too. Some classes need 5's `parameters`: "flat", or "by layer"."""

    def write(config: Any, spec: Any) -> Fields:
        ropes = _ropes(spec)
        if not (full := ropes.get(False) or ropes.get(True)):
            return {}
        kinds = {"full_attention": full, "sliding_attention": ropes.get(True) or full}
        by_layer = {kind: {"rope_theta": each.theta, **_scaling(each)} for kind, each in kinds.items()}
        newer = {"": {}, "flat": by_layer["full_attention"], "by layer": by_layer}[parameters]
        fields: Fields = {"rope_theta": full.theta} | ({"rope_scaling": _scaling(full)} if full.scaling else {})
        return fields | ({"rope_parameters": newer} if newer else {})

    return Link(_read_rope, write)


def _ropes(spec: Any) -> dict[bool, RopeSpec | None]:
    """By whether a layer has a window."""
    return {bool(layer.attention.window): layer.attention.rope for layer in spec.layers if layer.attention}


def _scaling(rope: RopeSpec) -> Fields:
    match rope.scaling:
        case None:
            return {"rope_type": "default"}
        case Llama3Scaling(factor, length, low, high):
            own: Fields = {"rope_type": "llama3", "low_freq_factor": low, "high_freq_factor": high}
        case YarnScaling(factor, length, fast, slow, truncate):
            own = {"rope_type": "yarn", "beta_fast": fast, "beta_slow": slow, "truncate": truncate}
            own["attention_factor"] = rope.amplitude
    return own | {"factor": float(factor), "original_max_position_embeddings": length}


def _read_rope(fields: Fields) -> Keys:
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    values: Keys = {}
    if "full_attention" in rope:
        rope, local = rope["full_attention"], rope.get("sliding_attention") or rope["full_attention"]
        scaled = local.get("rope_type", "default") != "default"
        if scaled and local | {"rope_theta": 0} != rope | {"rope_theta": 0}:
            raise InputError("sliding and full layers with different RoPE scalings are not supported.")
        values = {"local_rope_max_timescale": local.get("rope_theta", -1), "local_rope_scaling": scaled}
    for field in ("partial_rotary_factor", "mscale", "mscale_all_dim"):
        if rope.get(field, fields.get(field)) not in (None, 1):
            raise InputError(f"{field} other than 1 is not supported.")
    kind = choose("rope_type", rope.get("rope_type") or rope.get("type") or "default", ROPE_TYPES)
    values |= {"rope_type": kind, "rope_max_timescale": rope.get("rope_theta") or fields.get("rope_theta") or 10_000}
    if kind != "default":
        original = rope.get("original_max_position_embeddings") or fields["max_position_embeddings"]
        values |= {"rope_factor": rope["factor"], "original_max_position_embeddings": original}
    if kind == "llama3.1":
        values |= {"rope_low_freq_factor": rope["low_freq_factor"], "rope_high_freq_factor": rope["high_freq_factor"]}
    if kind == "yarn":
        values |= {
            "beta_fast": rope.get("beta_fast") or 32,
            "beta_slow": rope.get("beta_slow") or 1,
            "rope_truncate": rope.get("truncate", True),
            # Equal mscale and mscale_all_dim cancel.
            "rope_attention_scaling": "attention_factor" in rope or not {"mscale", "mscale_all_dim"} <= set(rope),
            "rope_attention_factor": rope.get("attention_factor"),
        }
    return values


def experts(count: str, width: str) -> tuple[Link, ...]:
    """The names of those fields. Versions of transformers differ in the first."""
    return (
        same(f"{count} num_experts n_routed_experts num_local_experts", "num_experts"),
        same("num_experts_per_tok", "num_experts_per_tok"),
        same(f"{width} intermediate_size", "base_moe_mlp_dim"),
    )


def dense_layers(name: str) -> Link:
    """The field that lists the layers without experts."""

    def read(fields: Fields) -> Keys:
        dense, sparse, count = fields.get(name) or [], fields.get("decoder_sparse_step", 1), fields["num_hidden_layers"]
        routed = [number for number in range(min(count, 10_000)) if number not in dense and (number + 1) % sparse == 0]
        for step in range(1, routed[0] + 2) if routed else ():
            if (routed[0] + 1) % step == 0 and routed == list(range(routed[0], min(count, 10_000), step)):
                return {"first_num_dense_layers": routed[0] + 1 - step, "interleave_moe_layer_step": step}
        raise InputError(f"dense layers ({name}, decoder_sparse_step) must come before routed ones, or evenly between.")

    return Link(read, lambda config, spec: {name: list(spec.owners.get("mlp", ()))})
