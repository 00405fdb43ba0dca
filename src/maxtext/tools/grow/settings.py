"""Finds the settings of the grown model, from those of its source and the keys that the user changes."""

from collections.abc import Sequence
from typing import Any

from maxtext.configs import unused_keys, values
from maxtext.configs.files import Settings
from maxtext.configs.schema import Config
from maxtext.errors import InputError, brief, note, suggestion
from maxtext.layers.moe.keys import EXPERT_KEYS

DEPTH = "base_num_decoder_layers"
# The keys that say which layer is of which kind.
LAYER_KEYS = (
    "attention_pattern",
    "feed_forward_pattern",
    "nope_layers",
    "nope_layer_interval",
    "compress_ratios",
    "index_share_pattern",
    "num_kv_shared_layers",
    "ple_layer_id",
)
MODEL_KEYS = (DEPTH, *EXPERT_KEYS, *LAYER_KEYS, "mtp_num_layers")


def grown_config(source: Config, given: Settings, keep: Sequence[int] | None) -> Config:
    """Returns the source's settings with only the layers `keep`, and then with the `given` changes."""
    asked = _typed(source, given)
    config = (_with_only(source, keep) if keep else source).updated(asked)
    if config.num_experts < source.num_experts:
        raise InputError(f"grow cannot remove experts. Give at least the source's num_experts={source.num_experts}.")
    if config.num_experts > 1 and source.num_experts == 1:
        if config.moe_beside_mlp:
            raise InputError(
                "moe_beside_mlp=true puts a norm after the dense MLP, so its function would change. "
                "Add moe_beside_mlp=false."
            )
        if "feed_forward_pattern" not in asked:
            config = config.updated({"feed_forward_pattern": config.feed_forward_pattern.replace("D", "E")})
    if config.num_decoder_layers < (kept := len(keep) if keep else source.num_decoder_layers):
        raise InputError(
            f"{DEPTH}={config.base_num_decoder_layers} has no room for {kept} layers. To drop some, name those that "
            f"stay, as in --keep-layers 0-{config.num_decoder_layers - 1}."
        )
    if config.mtp_num_layers > source.mtp_num_layers:
        raise InputError(
            f"The source has mtp_num_layers={source.mtp_num_layers}. Give more to the run that loads the result."
        )
    if problems := config.of_all_parts("problems"):
        raise InputError("\n".join(problems))
    if not keep and not changes(source, config):
        raise InputError(
            f"Nothing changes: the source has num_experts={source.num_experts} and "
            f"{DEPTH}={source.base_num_decoder_layers}. Raise one, or give --keep-layers."
        )
    if unused := unused_keys.review(config, [key for key in asked if key in changes(source, config)]):
        note(f"without effect here: {'; '.join(unused)}")
    return config


def changes(source: Config, grown: Config) -> dict[str, Any]:
    """Returns the grown model's keys that differ from the source's, as JSON values."""
    dumped = grown.model_dump(mode="json", include=set(MODEL_KEYS))
    return {key: dumped[key] for key in MODEL_KEYS if getattr(grown, key) != getattr(source, key)}


def for_training(source: Config, grown: Config) -> list[str]:
    """Returns the arguments that turn a job of the source's model into one of the grown model."""
    words = [values.as_argument(key, value) for key, value in changes(source, grown).items()]
    if source.model_name != "default":
        words.append("override_model_config=true")
    if grown.num_experts > 1 and source.num_experts == 1:
        words.append("balancing_recipe=switch")
    return words


def _typed(source: Config, given: Settings) -> dict[str, Any]:
    """Returns the values of the given keys, and refuses a change to any that growing does not follow."""
    asked = {}
    for key, setting in given.items():
        if key not in Config.model_fields:
            hint = suggestion(key, MODEL_KEYS) or " See maxtext grow --help."
            raise InputError(f"Unknown key {brief(key, 80)} ({setting.origin}).{hint}")
        if key in (*MODEL_KEYS, "init_weights_seed"):
            asked[key] = values.typed(key, setting)
        elif key not in ("plugins", "override_model_config") and values.typed(key, setting) != getattr(source, key):
            raise InputError(
                f"grow cannot change {key} ({setting.origin}). It changes num_experts, num_experts_per_tok and the "
                f"other keys of experts, {DEPTH} and the patterns of layers. Remove it."
            )
    return asked


def _with_only(source: Config, keep: Sequence[int]) -> Config:
    """Returns the settings of a model that has only these layers, with its patterns rewritten where they must be."""
    if keep[-1] >= source.num_decoder_layers:
        last = source.num_decoder_layers - 1
        raise InputError(f"--keep-layers has {keep[-1]}, and the source's layers are numbered 0 to {last}.")
    depth, uneven = divmod(len(keep) * source.base_num_decoder_layers, source.num_decoder_layers)
    if uneven:
        unit = source.num_decoder_layers // source.base_num_decoder_layers
        raise InputError(f"With the source's global_parameter_scale, --keep-layers needs a multiple of {unit} layers.")
    config = source.updated({DEPTH: depth})

    without_rope = [number for number, old in enumerate(keep) if not source.has_rope(old)]
    if source.nope_layers or without_rope != [number for number in range(len(keep)) if not config.has_rope(number)]:
        config = config.updated({"nope_layers": without_rope, "nope_layer_interval": -1})
    mixers = "".join(source.layer_letters[old] for old in keep)
    if config.layer_letters != mixers:
        config = config.updated({"attention_pattern": mixers})
    blocks = "".join(source.feed_forward_letters[old] for old in keep)
    if config.feed_forward_letters != blocks:
        leading = config.updated({"first_num_dense_layers": len(blocks) - len(blocks.lstrip("D"))})
        config = leading if leading.feed_forward_letters == blocks else config.updated({"feed_forward_pattern": blocks})
    hashed = sum(old < source.first_num_hash_layers for old in keep)
    return config.updated({"first_num_hash_layers": hashed})
