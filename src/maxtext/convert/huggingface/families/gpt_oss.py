"""The mapping for OpenAI's gpt-oss. Its class has one activation and one limit, whatever the file says."""

from maxtext.convert.huggingface.families.links import SIZES, experts, windows
from maxtext.convert.huggingface.families.mapping import Family, Fields, Keys, Link, only_written, same
from maxtext.convert.huggingface.families.ropes import rope

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_ROPE = rope("flat")


def _read_rope(fields: Fields) -> Keys:
    return _ROPE.read(fields | {"rope_parameters": fields.get("rope_parameters") or _YARN})


FAMILY = Family(
    "GptOss",
    {"decoder_block": "gpt_oss", "attention_sink": True, "mlp_bias": True, "routed_bias": True}
    | {"mlp_activations": ["sigmoid", "linear"], "mlp_activations_limit": 7},
    (
        *SIZES,
        Link(_read_rope, _ROPE.write),
        windows("layer_types", "sliding_window", unused=128),
        *experts("num_local_experts", "intermediate_size"),
        same("attention_bias", "attention_bias", True),
        only_written(lambda config, spec: {"hidden_act": "silu", "swiglu_limit": 7.0}),
    ),
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 150_000, "head_dim": 64, "num_key_value_heads": 8}
    | {"sliding_window": 128, "pattern": "LG"},
    tensors={"mlp.router.": "mlp.gate."},
    fused="interleaved",
    routed=True,
)
