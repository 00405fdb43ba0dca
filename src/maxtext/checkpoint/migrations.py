"""Keeps a stored run's behaviour where a default has changed since it began.

Each behaviour has a key, so the settings of every checkpoint of a run say which one the run has.
A key that the job states wins. The moving average needs no entry, as its correction is an array of the checkpoint.
"""

from typing import Any

from maxtext.configs import balancing, presets, values
from maxtext.configs.files import CONFIGS
from maxtext.configs.schema import Config, Optimization

# What a run had if its settings lack the key. A key that is not listed had its present default.
BEFORE_THE_KEY = {"weight_patterns_version": 1}


def before_the_keys(data: dict[str, Any]) -> dict[str, Any]:
    """Returns that for a run whose training stream has the identity `data`."""
    read_conversations = any(key.startswith("the chat template") for key in data)
    return BEFORE_THE_KEY | ({"chat_version": 1} if read_conversations else {})


def kept(config: Config, saved: Config) -> dict[str, Any]:
    """Returns the values that the job must take from the settings of the checkpoint that it goes on from."""
    keys = []
    if config.balancing_recipe != saved.balancing_recipe and balancing.RECIPE not in config.model_fields_set:
        keys += [balancing.RECIPE, *balancing.KEYS]
    if _patterns(config) & _patterns(saved):
        keys.append("weight_patterns_version")
    if saved.chat_version == 1 and (config.use_sft or config.grain_train_mixture_config_path):
        keys.append("chat_version")
    unstated = (key for key in keys if key not in config.model_fields_set)
    return {key: getattr(saved, key) for key in unstated if getattr(saved, key) != getattr(config, key)}


def kept_from_maxtext(config: Config) -> dict[str, Any]:
    """Returns the same for MaxText's checkpoint, which has no settings. MaxText's presets have no balancing recipe."""
    is_preset = not presets.is_hugging_face(config.model_name)
    conventions = presets.named_defaults("conventions.yml", "conventions", config.conventions)
    stated = presets.model_settings(config.model_name, CONFIGS) if is_preset else {}
    theirs = {key: values.typed(key, each) for key, each in (conventions | stated).items() if key in balancing.KEYS}
    return kept(config, Config.model_validate(theirs))


def _patterns(config: Optimization) -> set[str]:
    return {*config.adamw_mask, *config.learning_rate_multipliers, *config.trainable_parameters_mask}
