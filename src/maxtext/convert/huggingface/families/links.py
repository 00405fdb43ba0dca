"""The links that several families share."""

from collections.abc import Callable
from typing import Any

from maxtext.convert.huggingface.families.mapping import Fields, Keys, Link, choose, only_written, same
from maxtext.convert.huggingface.families.ropes import ropes_of
from maxtext.errors import InputError

MAX_LAYERS = 10_000  # The schema refuses more, after these links have run.
# Where several of their names map to one of ours, an export writes the first.
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "relu": "relu"}
LAYER_TYPES = {"full_attention": "G", "sliding_attention": "L", "linear_attention": "K"}


def _max_positions(config: Any, spec: Any) -> Fields:
    scalings = [rope.scaling for rope in ropes_of(spec).values() if rope and rope.scaling]
    stretched = [round(scaling.original_length * scaling.factor) for scaling in scalings]
    return {"max_position_embeddings": max([config.max_target_length, *stretched])}


MLP_WIDTH = same("intermediate_size dense_mlp_intermediate_size", "base_mlp_dim")
HEADLESS_SIZES = (
    same("vocab_size", "vocab_size"),
    same("hidden_size", "base_emb_dim"),
    MLP_WIDTH,
    same("num_hidden_layers", "base_num_decoder_layers"),
    same("num_attention_heads", "base_num_query_heads"),
    same("rms_norm_eps", "normalization_layer_epsilon", 1e-6),
    same("tie_word_embeddings", "logits_via_embedding", False),
    same("initializer_range", "init_std", 0.02, lambda config, spec: min(spec.init_std or 0.02, 1.0)),
    only_written(_max_positions),
)
SIZES = (
    *HEADLESS_SIZES,
    same("num_key_value_heads", "base_num_kv_heads", lambda fields: fields["num_attention_heads"]),
    same("head_dim", "head_dim", lambda fields: fields["hidden_size"] // fields["num_attention_heads"]),
)
ATTENTION_BIAS = (
    same("attention_bias", "attention_bias", False, lambda config, spec: bool(spec.attention_options.bias)),
)
MLP_BIAS = (same("mlp_bias", "mlp_bias", False, lambda config, spec: bool(spec.mlp_options.bias)),)
GRANITE_MULTIPLIERS = (
    same("embedding_multiplier", "embedding_multiplier", 1, lambda config, spec: spec.scales.embedding),
    same("attention_multiplier", "attention_multiplier", 1, lambda config, spec: spec.scales.query),
    same("logits_scaling", "logits_scaling", 1, lambda config, spec: 1 / spec.scales.logits),
    same("residual_multiplier", "residual_multiplier", 1),
)


def activation(name: str = "hidden_act", known: dict[str, str] = ACTIVATIONS) -> Link:
    """Returns the link between the field `name` and mlp_activations."""

    def read(fields: Fields) -> Keys:
        theirs = fields.get("hidden_activation") or fields.get("hidden_act", "silu")
        return {"mlp_activations": [choose("hidden_act", theirs, known), "linear"]}

    def write(config: Any, spec: Any) -> Fields:
        return {name: next((theirs for theirs, ours in known.items() if ours == spec.activations[0]), "silu")}

    return Link(read, write)


ONLY_SILU = activation(known={"silu": "silu", "swish": "silu"})  # For classes whose convolutions take it too.


def windows(*names: str, letters: str = "GL", unused: int | None = None) -> Link:
    """Returns the link for the attention pattern and the sliding window.

    `names` are the fields that the class obeys. `unused` is the window size that it needs even if no layer has one.
    """

    def write(config: Any, spec: Any) -> Fields:
        pattern = [letter if letter in letters else "G" for letter in config.layer_pattern]
        slides = "L" in pattern if "layer_types" in names else set(pattern) == {"L"}
        types = {letter: name for name, letter in LAYER_TYPES.items()}
        fields = {"layer_types": [types[letter] for letter in pattern], "max_window_layers": 0}
        fields |= {"sliding_window": config.sliding_window_size if slides else unused, "use_sliding_window": slides}
        return {name: fields[name] for name in names}

    def read(fields: Fields) -> Keys:
        if not names:  # The class ignores them.
            return read_windows({})
        if "use_sliding_window" in names and not fields.get("use_sliding_window"):
            if "sliding_attention" in (fields.get("layer_types") or ()):
                raise InputError("layer_types has sliding_attention, and use_sliding_window is off. Make them agree.")
            return read_windows({})
        return read_windows(fields)

    return Link(read, write)


def by_layer(fields: Fields, name: str) -> list[Any]:
    """Returns a field that must have one entry for each layer."""
    if len(fields[name]) != fields["num_hidden_layers"]:
        raise InputError(f"{name} has {len(fields[name])} entries for num_hidden_layers={fields['num_hidden_layers']}.")
    return fields[name]


def every(name: str, default: int, between: str = "L") -> Callable[[Fields], str]:
    """Returns a default `pattern` in which the field `name` says how often a global layer comes."""
    return lambda fields: between * (min(fields.get(name) or default, MAX_LAYERS) - 1) + "G"


def layers(fields: Fields) -> range:
    return range(min(fields["num_hidden_layers"], MAX_LAYERS))


def without_rope(numbers: list[int], count: int) -> Keys:
    """Returns the keys that turn RoPE off in these layers: an interval if possible, which suits any other depth too."""
    even = bool(numbers) and numbers == list(range(numbers[0], count, numbers[0] + 1))
    return {"nope_layer_interval": numbers[0] + 1 if even else -1, "nope_layers": [] if even else numbers}


def read_rope_flags(fields: Fields) -> list[int]:
    """Returns a 1 for each layer with RoPE and a 0 for the others, as no_rope_layers has, despite its name."""
    if fields.get("no_rope_layers"):
        return by_layer(fields, "no_rope_layers")
    return [int((number + 1) % fields.get("no_rope_layer_interval", 4) != 0) for number in layers(fields)]


ROPE_FLAGS = Link(
    lambda fields: without_rope([n for n, flag in enumerate(read_rope_flags(fields)) if not flag], len(layers(fields))),
    lambda config, spec: {"no_rope_layers": [int(config.has_rope(number)) for number in range(len(spec.layers))]},
)


def read_windows(fields: Fields) -> Keys:
    """Returns the attention pattern and window size, from layer_types or else the family's default `pattern`."""
    pattern = fields.get("pattern", "G")
    if fields.get("layer_types"):
        pattern = "".join(choose("layer_types", kind, LAYER_TYPES) for kind in by_layer(fields, "layer_types"))
    elif callable(pattern):
        pattern = pattern(fields)
    elif fields.get("use_sliding_window"):
        pattern = ("G" * fields.get("max_window_layers", 28)).ljust(fields["num_hidden_layers"], "L")
    window = fields.get("sliding_window") if "L" in pattern else None
    return {"attention_pattern": pattern if window else pattern.replace("L", "G"), "sliding_window_size": window or 0}


def experts(count: str, width: str) -> tuple[Link, ...]:
    """Returns the links for the experts' number, top-k and width, given the class's names for two of those fields.

    Versions of transformers differ in the name for the number.
    """
    return (
        same(f"{count} num_experts n_routed_experts num_local_experts", "num_experts"),
        same("num_experts_per_tok", "num_experts_per_tok"),
        same(f"{width} intermediate_size", "base_moe_mlp_dim"),
    )


def grouped_routing(shared: str = "", normalized: str = "", groups: str = "") -> tuple[Link, ...]:
    """Returns the links for DeepSeek's routing fields. The arguments are a class's own names for three of them."""
    return (
        same(f"{shared} n_shared_experts", "shared_experts", 1, lambda config, spec: config.shared_experts or 1),
        same(f"{normalized} norm_topk_prob", "norm_topk_prob", True),
        same("routed_scaling_factor", "routed_scaling_factor", 1, lambda config, spec: spec.moe.scale),
        same(f"{groups} n_group", "n_routing_groups", 1, lambda config, spec: (spec.moe.groups or (1, 1))[0]),
        same("topk_group", "topk_routing_group", 1, lambda config, spec: (spec.moe.groups or (1, 1))[1]),
    )


def routed_layers(name: str, routed: list[int], count: int) -> Keys:
    """Returns the keys that put experts in exactly the layers `routed`, or raises an error naming the field."""
    for step in range(1, routed[0] + 2) if routed else ():
        if (routed[0] + 1) % step == 0 and routed == list(range(routed[0], count, step)):
            return {"first_num_dense_layers": routed[0] + 1 - step, "interleave_moe_layer_step": step}
    raise InputError(f"dense layers ({name}) must come before routed ones, or evenly between them.")


def read_mlp_layer_types(fields: Fields) -> list[bool]:
    """Returns whether each layer has experts."""
    known = {"dense": False, "sparse": True}
    return [choose("mlp_layer_types", kind, known) for kind in by_layer(fields, "mlp_layer_types")]


def write_mlp_layer_types(config: Any, spec: Any) -> Fields:
    return {"mlp_layer_types": ["sparse" if "moe" in layer.stacks else "dense" for layer in spec.layers]}


def dense_layers(name: str) -> Link:
    """Returns the link for the field `name`, which lists the layers without experts."""

    def read(fields: Fields) -> Keys:
        dense, sparse = fields.get(name) or [], fields.get("decoder_sparse_step", 1)
        routed = [number for number in layers(fields) if number not in dense and (number + 1) % sparse == 0]
        return routed_layers(f"{name}, decoder_sparse_step", routed, len(layers(fields)))

    return Link(read, lambda config, spec: {name: list(spec.owners.get("mlp", ()))})
