"""Builds the config. Weakest first: base.yml, conventions, block, model, the user's file, arguments and variables."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maxtext.configs import (
    budget,
    checks,
    compat,
    data_checks,
    files,
    huggingface,
    plugin_keys,
    presets,
    serialized,
    unused_keys,
    values,
)
from maxtext.configs.fields import defaults
from maxtext.configs.files import CONFIGS, Setting, Settings
from maxtext.configs.nodes import in_nodes
from maxtext.configs.schema import Architecture, Config
from maxtext.errors import InputError, brief, note, suggestion
from maxtext.redaction import without_secrets
from maxtext.storage import access


def initialize(argv: Sequence[Any], in_use: Sequence[str] = (), **overrides: Any) -> Config:
    """Builds the config of a command line: argv[0] is ignored, then come an optional YAML file and key=value pairs.

    The caller always reads the keys `in_use`, so they are never reported as unused.
    """
    return announced(*given_by(argv, **overrides), in_use)


def announced(
    given: Settings, beside: Path, in_use: Sequence[str], inherited: Settings | None = None, trains: bool = True
) -> Config:
    """Builds the config as `resolve` does, applies its storage retry limit, and prints the notes about it."""
    _set_retry_limit(given)
    config, unused = resolve(given, beside, inherited, in_use, trains)
    access.retry_seconds = config.storage_retry_seconds
    if unused:
        note(f"without effect here: {'; '.join(unused)}")
    if presets.is_hugging_face(config.model_name, beside):
        huggingface.announce(config.model_name, config.load_balance_loss_weight)
    return config


initialize_pydantic = initialize


def given_by(argv: Sequence[Any], **overrides: Any) -> tuple[Settings, Path]:
    """Returns what the user set in files, arguments and variables, and the folder of their config file."""
    arguments, serialized_overrides = serialized.unpack([str(argument) for argument in argv[1:]])
    name = ""
    if arguments and arguments[0].lower().endswith((".yml", ".yaml")) and not re.match(r"\w+=", arguments[0]):
        name = arguments.pop(0)
    direct = {key: Setting(value, "from launch") for key, value in serialized_overrides.items()}
    direct |= _from_arguments(arguments)
    direct = _with_environment(direct | {key: Setting(value, "an argument") for key, value in overrides.items()})
    _set_retry_limit(direct)
    path = files.find(name) if name else CONFIGS / "base.yml"
    return files.layered(files.load(path), direct), path.parent


def _set_retry_limit(known: Settings) -> None:
    """Applies storage_retry_seconds early, as the config file and the model's files can be in a bucket too."""
    setting = known.get("storage_retry_seconds")
    if setting and "${" not in str(setting.value):
        access.retry_seconds = values.typed("storage_retry_seconds", setting)


def resolve(
    given: Settings,
    beside: Path = CONFIGS,
    inherited: Settings | None = None,
    in_use: Sequence[str] = (),
    trains: bool = True,
) -> tuple[Config, list[str]]:
    """Returns the config for the settings that the user gave, and a phrase for each that has no effect.

    Settings `inherited` from a checkpoint count as the model's, but a change to them is judged when the weights are
    loaded. The keys `in_use` are never reported as unused. A command that never `trains` needs no training files.
    """
    base = defaults()
    model = presets.model_settings(_peek("model_name", base | given), beside) | (inherited or {})
    model |= presets.tokenizer_type(given, model)
    stated = files.layered(model, given)
    chosen = base | stated
    plugins = plugin_keys.load(_peek("plugins", chosen), _peek("opt_type", chosen))
    own_keys = plugin_keys.keys(plugins, unknown=any(not _is_known(key) for key in stated))
    for key, setting in stated.items():
        _require_known(key, setting, own_keys)
    conventions = presets.named_defaults("conventions.yml", "conventions", _peek("conventions", chosen))
    block = presets.named_defaults("blocks.yml", "decoder_block", _peek("decoder_block", chosen).lower())
    settings = values.interpolate(base | conventions | block | stated)

    own = {key: settings.pop(key) for key in list(settings) if key in own_keys}
    unused = compat.review({key: setting for key, setting in settings.items() if key not in base}, settings)
    config = Config.model_validate({key: values.typed(key, settings[key]) for key in base} | {"plugins": plugins})
    config, unused_plugins = plugin_keys.completed(config, own)
    if "attention_pattern" in model and "attention_pattern" not in given | (inherited or {}):
        plugin_keys.check_named_model(config, str(model["attention_pattern"].value))
    _check_clashes(config, {key: model[key] for key in model if key not in (inherited or {})}, given)
    changed = [key for key in given if key in base and getattr(config, key) != values.typed(key, base[key])]
    config = budget.as_loaded(config, stated)
    node, count = in_nodes(config.compile_topology, config.compile_topology_num_slices)
    config = config.updated({"compile_topology": node, "compile_topology_num_slices": count})
    if trains:
        checks.check(config, data_checks.missing_training_files, checks.later_stage)
    else:
        checks.check(config)
    return config, unused + unused_plugins + unused_keys.review(config, [key for key in changed if key not in in_use])


def peek(key: str, given: Settings) -> Any:
    """Returns the value that the user gave a key, or else its default, without building the config."""
    return _peek(key, defaults() | given)


def _peek(key: str, settings: Settings) -> Any:
    """Returns one key's typed value early, for keys that decide which other settings there are."""
    return values.typed(key, values.interpolate(settings, only=key)[key])


def _from_arguments(arguments: Sequence[str]) -> Settings:
    settings, arguments = {}, without_secrets(arguments)
    for position, argument in enumerate(arguments):
        key, equals, text = argument.partition("=")
        if key.startswith("-"):
            fixed = f"{key.lstrip('-').replace('-', '_')}={brief(text) or 'VALUE'}"
            raise InputError(f"{brief(argument)}: settings take no dashes. Write {fixed}.")
        if key.lower().endswith((".yml", ".yaml")):
            raise InputError(f"{argument}: give one config file, before the settings. It can name a base_config.")
        if not equals or not key:
            following = next((word for word in arguments[position + 1 : position + 3] if "=" not in word), "VALUE")
            example = f"{key}={following}" if key in Config.model_fields else "steps=10"
            raise InputError(f"{brief(argument)!r} is not key=value. Write it without spaces, as in {example}.")
        settings[key] = Setting(values.unquote(key, text), "on the command line")
    return settings


def _with_environment(arguments: Settings) -> Settings:
    settings = dict(arguments)
    for variable, text in os.environ.items():
        if variable.startswith("M_"):
            key = variable.removeprefix("M_").lower()
            if key in arguments:
                raise InputError(f"{key} is set both on the command line and by {variable}. Remove one.")
            settings[key] = Setting(values.unquote(key, text), f"from the variable {variable}")
    return settings


def _is_known(key: str) -> bool:
    return key in Config.model_fields or key.partition(".")[0] in compat.table()


def _require_known(key: str, setting: Setting, own_keys: set[str]) -> None:
    if not _is_known(key) and key not in own_keys:
        hint = suggestion(key, [*Config.model_fields, *own_keys]) or suggestion(key, compat.table())
        hint = hint or " base.yml lists the keys."
        raise InputError(f"Unknown key {brief(key, 80)} ({setting.origin}).{hint}")


def _check_clashes(config: Config, model: Settings, given: Settings) -> None:
    fixed = {key: values.typed(key, model[key]) for key in given if key in model and key in Architecture.model_fields}
    clashes = [
        f"{key}={getattr(config, key)} ({given[key].origin}) against {value}"
        for key, value in fixed.items()
        if getattr(config, key) != value
    ]
    if clashes and not config.override_model_config:
        raise InputError(
            f"model_name={config.model_name} sets other values: {'; '.join(clashes)}. "
            "Remove yours, or add override_model_config=true."
        )
