"""Reads checkpoints that earlier releases wrote, and keeps their runs' behaviour where a default has changed.

`migrate` upgrades a manifest in memory, one format version at a time, so other modules see only the current format.
Stored files are never rewritten. To change the format, raise `FORMAT_VERSION` and add a function to `MIGRATIONS`.

Each behaviour that has changed has a config key, so later checkpoints of an old run record it too. A key that the job
states wins. The moving average needs no migration, as its bias correction is an array of the checkpoint.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from maxtext.checkpoint import origin
from maxtext.configs import balancing, presets, values
from maxtext.configs.data_settings import shares
from maxtext.configs.files import CONFIGS
from maxtext.configs.schema import Config, Optimization
from maxtext.convert.huggingface.tokenizer import files as tokenizer_files
from maxtext.errors import InputError

Manifest = dict[str, Any]
FORMAT_VERSION = 3
FIRST_VERSION_WITH_CHECKSUMS = 2
# How runs treated their data before these keys existed. The keys' default, auto, now resolves to the opposite.
FORMAT_2_DATA_RULES = {"train_on_eval_files": True, "skip_steps_without_targets": False, "read_repeated_files": True}


def migrate(manifest: Manifest) -> Manifest:
    """Returns a stored manifest in the current format. A malformed one raises KeyError, TypeError or ValueError."""
    for version in range(manifest["format_version"], FORMAT_VERSION):
        manifest = MIGRATIONS[version](manifest) | {"format_version": version + 1}
    return manifest


def _from_format_1(manifest: Manifest) -> Manifest:
    """Marks every checksum as absent, as format 1 has none."""
    return manifest | {"array_checksums": {}, "cursor_checksum": None}


def _from_format_2(manifest: Manifest) -> Manifest:
    """Fills in the entries and settings that format 2 gained over time without a new version number.

    Only the keys tell such manifests apart, and this is the one place that looks at which are there.
    """
    absent: Manifest = {"plugins": [], "origin": {}, "metrics_file": "", "mean_of": []}
    absent |= {"sources": None, "evaluations": {}, "tokenizer": None}
    settings = format_2_defaults(dict(manifest["data"]), manifest["settings"]) | dict(manifest["settings"])
    implied = {key: value for key, value in FORMAT_2_DATA_RULES.items() if settings.get(key) is None}
    return absent | manifest | {"settings": settings, "implied_settings": implied}


MIGRATIONS: dict[int, Callable[[Manifest], Manifest]] = {1: _from_format_1, 2: _from_format_2}


def format_2_defaults(data: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Returns what a format 2 run had for keys that its `settings` lack, given the identity of its training `data`.

    A key that is not returned had its present default.
    """
    defaults = {"weight_patterns_version": 1}
    if settings.get("weight_dtype") == "bfloat16":
        defaults["param_update_stochastic_rounding"] = False
    if any(key.startswith("the chat template") for key in data):
        defaults["chat_version"] = 1
    return defaults


def trusted_origin_files(files: origin.Files, config: Config, tokenized_text: bool) -> origin.Files:
    """Returns the origin files that describe a run whose manifest records no tokenizer.

    Releases that recorded none copied the source model's tokenizer, even if the run's `config` named another.
    """
    if origin.TOKENIZER not in files or config.dataset_type == "synthetic":
        return files
    if tokenized_text and config.tokenizer_type == "huggingface":
        return files
    if _names_another_tokenizer(config, files[origin.TOKENIZER]):
        return origin.without_ids(files)
    return origin.without_tokenizer(files) if tokenized_text else files


def sources_without_files(data: dict[str, Any], config: Config) -> list[dict[str, Any]]:
    """Returns the data sources of a run whose manifest describes none, from its `data` identity and its `config`.

    Releases that described none know a source only by its fingerprint and its paths.
    """
    key = config.files_key("train")
    listed = data.get(key, [])
    fingerprints = [listed] if isinstance(listed, str) else [fingerprint for fingerprint, _ in listed]
    names = [share.patterns for share in shares(key, getattr(config, key))]
    return [{"key": known, "name": name, "files": []} for known, name in zip(fingerprints, names, strict=False)]


def preserved_settings(config: Config, saved: Config) -> dict[str, Any]:
    """Returns the values that the job must take from the settings of the checkpoint that it goes on from."""
    keys = []
    if config.balancing_recipe != saved.balancing_recipe and balancing.RECIPE not in config.model_fields_set:
        keys += [balancing.RECIPE, *balancing.KEYS]
    if _patterns(config) & _patterns(saved):
        keys.append("weight_patterns_version")
    if saved.chat_version == 1 and (config.use_sft or config.grain_train_mixture_config_path):
        keys.append("chat_version")
    if config.weight_dtype == saved.weight_dtype == "bfloat16":
        keys.append("param_update_stochastic_rounding")
    unstated = (key for key in keys if key not in config.model_fields_set)
    return {key: getattr(saved, key) for key in unstated if getattr(saved, key) != getattr(config, key)}


def preserved_from_maxtext(config: Config) -> dict[str, Any]:
    """Returns the values to keep when continuing from MaxText's checkpoint, whose presets have no balancing recipe."""
    is_preset = not presets.is_hugging_face(config.model_name)
    conventions = presets.named_defaults("conventions.yml", "conventions", config.conventions)
    stated = presets.model_settings(config.model_name, CONFIGS) if is_preset else {}
    theirs = {key: values.typed(key, each) for key, each in (conventions | stated).items() if key in balancing.KEYS}
    return preserved_settings(config, Config.model_validate(theirs))


def _patterns(config: Optimization) -> set[str]:
    return {*config.adamw_mask, *config.learning_rate_multipliers, *config.trainable_parameters_mask}


def _names_another_tokenizer(config: Config, of_source: bytes) -> bool:
    """Returns whether a run named a tokenizer other than its model's, whose tokenizer.json is `of_source`."""
    if config.tokenizer_type == "bytes":
        return True
    path, sources = config.tokenizer_path, filter(None, (config.model_name, config.load_parameters_path))
    if not path or any(f"{path}/".startswith(f"{source.rstrip('/')}/") for source in sources):
        return False
    if not presets.is_hugging_face(config.model_name):
        named = presets.model_settings(config.model_name, CONFIGS).get("tokenizer_path")
        if named and named.value == path:
            return False
    with suppress(InputError):
        return tokenizer_files.copied(config).get(origin.TOKENIZER) != of_source
    return True
