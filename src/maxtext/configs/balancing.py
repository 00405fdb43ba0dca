"""Applies `balancing_recipe`, which gives defaults to the keys that balance the experts."""

from maxtext.configs import presets, values
from maxtext.configs.files import CONFIGS, Setting, Settings
from maxtext.configs.schema import Config
from maxtext.errors import note

RECIPE, WEIGHT, FORM = "balancing_recipe", "load_balance_loss_weight", "load_balance_form"
GROUP, RATE = "load_balance_group_seqs", "routed_bias_update_rate"
KEYS = (WEIGHT, FORM, GROUP, RATE)


def with_recipe(config: Config, stated: Settings) -> Config:
    """Returns the config with its recipe's values, given the settings that the user and the model have `stated`.

    The result's `model_fields_set` has the keys that the user gave, which a stored run does not take from its
    checkpoint.
    """
    given = {key for key, setting in stated.items() if key in Config.model_fields and not _from_model(setting)}
    recipe = {
        key: values.typed(key, setting)
        for key, setting in presets.named_defaults("balancing.yml", RECIPE, config.balancing_recipe).items()
    }
    # A model's own value refines the model's recipe, and gives way to a recipe that the user names.
    refined = {key for key in KEYS if key in stated and getattr(config, key) != recipe.get(key) and RECIPE not in given}
    own = given | refined
    if own & {WEIGHT, FORM}:  # A weight from a MaxText command line must keep the meaning that it has there.
        own |= {FORM, GROUP}
        if WEIGHT in given and FORM not in given and config.load_balance_loss_weight and FORM in recipe:
            note(f"{WEIGHT} scales the loss of {FORM}={getattr(config, FORM)}. The recipe's has {FORM}={recipe[FORM]}")
    settings = dict(config) | {key: value for key, value in recipe.items() if key not in own}
    return Config.model_construct(given, **settings)


def _from_model(setting: Setting) -> bool:
    """Returns whether a setting comes from model_name, or from a packaged preset named as a file's base_config."""
    origins = "from model_name=", f"in {CONFIGS / 'models'}"
    return setting.origin.startswith(origins) or (not setting.in_file and setting.origin.endswith("/config.json"))
