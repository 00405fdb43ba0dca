"""The mapping for DeepSeek V4. DeepSeek's own config.json has other fields than the one that transformers writes."""

from typing import Any

from maxtext.convert.huggingface.families.links import HEADLESS_SIZES, MLP_WIDTH, activation, experts, layers
from maxtext.convert.huggingface.families.mapping import Family, Fields, Keys, Link, choose, either, only_written, same
from maxtext.convert.huggingface.families.ropes import rope, scaling_fields
from maxtext.errors import InputError
from maxtext.layers.attention.keys import RopeSpec
from maxtext.layers.compressed_attention.keys import HEAVY, SLIDING, SPARSE, CompressedSpec, compressed_of, rope_of
from maxtext.layers.moe.keys import HASH_MOE

_PUBLISHED_RATIOS = {0: SLIDING, 4: SPARSE, 128: HEAVY}  # Our stacks have the names of its layer_types.
_ROPE = rope(partial=True)


def _first_of(fields: Fields, name: str) -> list[Any]:
    """Returns a field's entry for each layer. More may follow, for multi-token prediction."""
    count = fields["num_hidden_layers"]
    if len(fields[name]) < count:
        raise InputError(f"{name} has {len(fields[name])} entries for num_hidden_layers={count}.")
    return fields[name][:count]


def _read_layers(fields: Fields) -> Keys:
    if fields.get("layer_types") is not None:
        kinds = _first_of(fields, "layer_types")
    elif fields.get("compress_ratios") is not None:
        kinds = [choose("compress_ratios", ratio, _PUBLISHED_RATIOS) for ratio in _first_of(fields, "compress_ratios")]
    else:
        kinds = [SPARSE if number > 2 and number % 2 else HEAVY for number in layers(fields)]
    rates = {kind: ratio for ratio, kind in _PUBLISHED_RATIOS.items()} | (fields.get("compress_rates") or {})
    for kind, name in ((SPARSE, "compress_rate_csa"), (HEAVY, "compress_rate_hca")):
        rates[kind] = fields.get(name) or rates[kind]
    if rates[SPARSE] == rates[HEAVY] and HEAVY in kinds:
        raise InputError("compress_rates with the same rate for both kinds of layer is not supported.")
    ratios = [choose("layer_types", kind, rates) for kind in kinds]
    return {"compress_ratios": ratios, "sparse_compress_ratio": rates[SPARSE]}


def _write_layers(config: Any, spec: Any) -> Fields:
    own = [compressed_of(config, number) for number in range(len(spec.layers))]
    rates = {SPARSE: config.sparse_compress_ratio, HEAVY: 128} | {each.kind: each.ratio for each in own if each.ratio}
    fields: Fields = {"layer_types": [each.kind for each in own], "compress_rates": rates}
    if all(_PUBLISHED_RATIOS.get(each.ratio) == each.kind for each in own):  # DeepSeek's own code reads this form.
        fields["compress_ratios"] = [each.ratio for each in own]
    return fields


def _read_hash_layers(fields: Fields) -> Keys:
    if fields.get("mlp_layer_types") is None:
        return {"first_num_hash_layers": 3 if fields.get("num_hash_layers") is None else fields["num_hash_layers"]}
    known = {"hash_moe": True, "moe": False}
    hashed = [choose("mlp_layer_types", kind, known) for kind in _first_of(fields, "mlp_layer_types")]
    if hashed != sorted(hashed, reverse=True):
        raise InputError("mlp_layer_types must have all hash_moe layers before the others.")
    return {"first_num_hash_layers": sum(hashed)}


def _write_hash_layers(config: Any, spec: Any) -> Fields:
    kinds = ["hash_moe" if HASH_MOE in layer.stacks else "moe" for layer in spec.layers]
    return {"mlp_layer_types": kinds, "num_hash_layers": kinds.count("hash_moe")}


def _both_ropes(fields: Fields) -> Fields:
    """Returns the parameters of the two RoPEs. In the older form, a scaling is for the compressed layers only."""
    given = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if all(isinstance(given.get(name), dict) for name in ("main", "compress")):
        return given
    share = fields.get("partial_rotary_factor")
    share = share or (fields["qk_rope_head_dim"] / fields["head_dim"] if fields.get("qk_rope_head_dim") else 1 / 8)
    compress = {"attention_factor": 1.0} | given | {"rope_theta": fields["compress_rope_theta"]}
    main = {"rope_theta": fields["rope_theta"]}
    return {"main": main | {"partial_rotary_factor": share}, "compress": compress | {"partial_rotary_factor": share}}


def _read_rope(fields: Fields) -> Keys:
    both, length = _both_ropes(fields), {"max_position_embeddings": fields["max_position_embeddings"]}
    # transformers looks for truncate outside these parameters, where the class leaves nothing.
    main, compress = (
        _ROPE.read(length | {"rope_parameters": both[name] | {"truncate": True}}) for name in ("main", "compress")
    )
    thetas = {
        "rope_max_timescale": main.pop("rope_max_timescale"),
        "compressed_rope_max_timescale": compress.pop("rope_max_timescale"),
    }
    share = compress.pop("partial_rotary_factor")
    scaled = main["rope_type"] != "default" or main["rope_linear_scaling_factor"] != 1
    if main.pop("partial_rotary_factor") != share or (scaled and main != compress):
        raise InputError("rope_parameters with another partial_rotary_factor or scaling in main is not supported.")
    return compress | thetas | {"qk_rope_head_dim": int(fields["head_dim"] * share), "local_rope_scaling": scaled}


def _write_rope(config: Any, spec: Any) -> Fields:
    main, compress = rope_of(config, compressed=False), rope_of(config, compressed=True)
    share = config.qk_rope_head_dim / config.head_dim
    share += 1e-9 * (int(config.head_dim * share) < config.qk_rope_head_dim)  # The class rounds the product down.

    def parameters(one: RopeSpec) -> Fields:
        return {"rope_theta": one.theta, "partial_rotary_factor": share} | scaling_fields(one)

    scaling = compress.scaling
    stretched = round(scaling.original_length * scaling.factor) if scaling else 0
    return {
        "rope_parameters": {"main": parameters(main), "compress": parameters(compress)},
        "rope_theta": main.theta,
        "compress_rope_theta": compress.theta,
        "partial_rotary_factor": share,
        "qk_rope_head_dim": config.qk_rope_head_dim,
        "max_position_embeddings": max(config.max_target_length, stretched),
    }


def _above(name: str, key: str, least: float, otherwise: float) -> Link:
    """Links a field to a key whose values up to `least` turn off what the class always has."""
    link = same(name, key, written=lambda config, spec: own if (own := getattr(config, key)) > least else otherwise)

    def read(fields: Fields) -> Keys:
        if fields[name] <= least:
            raise InputError(f"{name}={fields[name]} is not supported. It must be above {least}.")
        return link.read(fields)

    return Link(read, link.write)


def _within(ours: str, theirs: str, names: dict[str, str]) -> dict[str, str]:
    return {ours + weight: theirs + tensor for weight, tensor in names.items()}


_COMPRESSOR = {
    "key_value.kernel": "wkv.weight",
    "gate.kernel": "wgate.weight",
    "position_bias": "ape",
    "norm.scale": "norm.weight",
}
_ATTENTION = {
    "query_down.kernel": "wq_a.weight",
    "query_rank_norm.scale": "q_norm.weight",
    "query_up.kernel": "wq_b.weight",
    "key_value.kernel": "wkv.weight",
    "key_value_norm.scale": "norm.weight",
    "sinks": "attn_sink",
    "out_groups_kernel": "wo_a.weight",
    "out.kernel": "wo_b.weight",
    **_within("compressor.", "compressor.", _COMPRESSOR),
    **_within("indexer.compressor.", "indexer.compressor.", _COMPRESSOR),
    "indexer.query.kernel": "indexer.wq_b.weight",
    "indexer.head_weights.kernel": "indexer.weights_proj.weight",
}
_MATRICES = {"gate": "w1.weight", "down": "w2.weight", "up": "w3.weight"}
_MOE = {
    "router.kernel": "gate.weight",
    "router.bias": "gate.bias",
    "router.expert_ids": "gate.tid2eid",
    **{f"experts.{ours}_kernel": f"experts.{{expert}}.{theirs}" for ours, theirs in _MATRICES.items()},
    **{f"shared.{ours}.kernel": f"shared_experts.{theirs}" for ours, theirs in _MATRICES.items()},
}
_MHC = {"kernel": "fn", "bias": "base", "gains": "scale"}

FAMILY = Family(
    "DeepseekV4",
    # The class does not read n_shared_experts, norm_topk_prob or num_key_value_heads.
    {"decoder_block": "deepseek4", "shared_experts": 1, "norm_topk_prob": True, "base_num_kv_heads": 1},
    (
        *(link for link in HEADLESS_SIZES if link is not MLP_WIDTH),
        *experts("n_routed_experts", "moe_intermediate_size"),
        activation(),
        same("head_dim", "head_dim"),
        same("q_lora_rank", "q_lora_rank"),
        same("o_groups", "o_groups"),
        same("o_lora_rank", "o_lora_rank"),
        same("sliding_window", "sliding_window_size"),
        same("index_n_heads", "indexer_n_heads"),
        same("index_head_dim", "indexer_head_dim"),
        same("index_topk", "indexer_topk"),
        _above("hc_mult", "mhc_expansion_rate", 1, 4),
        same("hc_sinkhorn_iters", "sinkhorn_iterations"),
        same("hc_eps", "mhc_epsilon"),
        _above("swiglu_limit", "mlp_activations_limit", 0, 10.0),
        either("scoring_func", "routed_score_func", {"sqrtsoftplus": "sqrtsoftplus", "sigmoid": "sigmoid"}),
        same("routed_scaling_factor", "routed_scaling_factor", written=lambda config, spec: float(spec.moe.scale)),
        Link(_read_layers, _write_layers),
        Link(_read_hash_layers, _write_hash_layers),
        Link(_read_rope, _write_rope),
        only_written(
            lambda config, spec: (
                {"num_key_value_heads": 1, "n_shared_experts": 1, "norm_topk_prob": True}
                | {"topk_method": "noaux_tc", "num_nextn_predict_layers": 0}
            )
        ),
    ),
    defaults={"head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128}
    | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "swiglu_limit": 10.0}
    | {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}
    | {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5}
    | {"rope_theta": 10_000, "compress_rope_theta": 160_000, "max_position_embeddings": 2**20},
    weights={
        "head": "head.weight",
        "pre_attention_norm.scale": "attn_norm.weight",
        "pre_mlp_norm.scale": "ffn_norm.weight",
        **_within("residual.", "model.hc_head.hc_", _MHC),
        **_within("mixer_mhc.", "hc_attn_", _MHC),
        **_within("feed_forward_mhc.", "hc_ffn_", _MHC),
        **_within(f"{SLIDING}.", "attn.", _ATTENTION),
        **_within(f"{SPARSE}.", "attn.", _ATTENTION),
        **_within(f"{HEAVY}.", "attn.", _ATTENTION),
        **_within("moe.", "ffn.", _MOE),
        **_within(f"{HASH_MOE}.", "ffn.", _MOE),
    },
    published_names={
        r"^embed\.": "model.embed_tokens.",
        r"^hc_head_": "model.hc_head.hc_",
        r"^(layers|norm)\.": r"model.\1.",
        r"\.attn\.kv_norm\.": ".attn.norm.",
    },
    in_memory_names={
        ".self_attn.compressor.indexer.scorer.": ".attn.indexer.",
        ".self_attn.compressor.indexer.q_b_proj.": ".attn.indexer.wq_b.",
        ".self_attn.compressor.indexer.": ".attn.indexer.compressor.",
        ".self_attn.": ".attn.",
        ".compressor.gate_proj.": ".compressor.wgate.",
        ".position_bias": ".ape",
        ".attn.sinks": ".attn.attn_sink",
        ".kv_proj.": ".wkv.",
        ".kv_norm.": ".norm.",
        ".q_a_norm.": ".q_norm.",
        **{f".{role}_{rank}_proj.": f".w{role}_{rank}." for role in "qo" for rank in "ab"},
        ".attn_hc.": ".hc_attn_",
        ".ffn_hc.": ".hc_ffn_",
        ".mlp.shared_experts.": ".mlp.shared_expert.",
    },
    module_names={
        ".attn.indexer.compressor.": ".attn.compressor.indexer.",
        ".attn.indexer.weights_proj.": ".attn.compressor.indexer.scorer.weights_proj.",
        ".attn.indexer.": ".attn.compressor.indexer.",
        ".attn.": ".self_attn.",
        ".ffn.": ".mlp.",
        ".wgate.": ".gate_proj.",
        ".wkv.": ".kv_proj.",
        **{f".w{role}_{rank}.": f".{role}_{rank}_proj." for role in "qo" for rank in "ab"},
        **{f".w{number}.": f".{role}_proj." for number, role in enumerate(("gate", "down", "up"), 1)},
    },
    routed=True,
    # The class gives a bias to the shared expert only, and takes its balancing loss from scores that it does not use.
    refused=("mlp_bias", "output_router_logits"),
    offered=lambda spec: bool(spec.find_all(CompressedSpec)),
)
