"""The mapping for Ministral 3's text model, whose queries grow with their position."""

import math
from typing import Any

from maxtext.convert.huggingface.families.links import SIZES, activation, windows
from maxtext.convert.huggingface.families.mapping import Family, Fields, Keys, Link
from maxtext.convert.huggingface.families.ropes import rope

_ROPE, _PERIOD = rope("flat"), "original_max_position_embeddings"
_DEFAULT_ROPE: Fields = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1}
_DEFAULT_ROPE |= {_PERIOD: 16384, "llama_4_scaling_beta": 0.1}


def _read_rope(fields: Fields) -> Keys:
    """Returns the keys of RoPE and of the queries' scale, which the class keeps among RoPE's parameters."""
    own = dict(fields.get("rope_scaling") or fields.get("rope_parameters") or _DEFAULT_ROPE)
    mscales = own.pop("mscale", None), own.pop("mscale_all_dim", None)
    if all(mscales) and own.get("attention_factor") is None and "factor" in own:
        above, below = (1 + 0.1 * mscale * math.log(own["factor"]) for mscale in mscales)
        own["attention_factor"] = above / below
    keys = _ROPE.read(fields | {"rope_scaling": None, "rope_parameters": own})
    return keys | {"query_position_scale": own["llama_4_scaling_beta"], "query_position_period": own[_PERIOD]}


def _write_rope(config: Any, spec: Any) -> Fields:
    own = _ROPE.write(config, spec).get("rope_parameters", {})
    return {
        "rope_parameters": {
            _PERIOD: config.query_position_period,
            **own,
            "llama_4_scaling_beta": config.query_position_scale,
        }
    }


FAMILY = Family(
    "Ministral3",
    {"decoder_block": "ministral3"},
    (*SIZES, activation(), Link(_read_rope, _write_rope), windows("sliding_window")),
    defaults={"rms_norm_eps": 1e-5, "head_dim": 128, "num_key_value_heads": 8, "pattern": "L"},
    offered=lambda spec: bool(spec.attention_options.position_scale),
)
