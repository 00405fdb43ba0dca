"""Looks up the settings that `model_name`, `decoder_block` and `conventions` stand for."""

import re
from pathlib import Path

from maxtext.configs import files, huggingface
from maxtext.configs.files import CONFIGS, Setting, Settings
from maxtext.errors import InputError, accessing, brief, suggestion
from maxtext.storage import access, hub


def preset_files(beside: Path) -> dict[str, Path]:
    """Returns the presets by name, from models/ beside the config file, one folder up, the package, then the cwd."""
    folders = [beside / "models", beside.absolute().parent / "models", CONFIGS / "models", Path("models")]
    found = (path for folder in reversed(folders) for path in access.children(folder))
    return {path.stem: path for path in found if path.suffix == ".yml"}


def is_hugging_face(name: str, beside: Path = CONFIGS) -> bool:
    """Returns whether a valid model_name names a Hugging Face model and not a preset."""
    return name not in ("default", "") and name.removesuffix("-Instruct") not in preset_files(beside)


def model_settings(name: str, beside: Path) -> Settings:
    if name in ("default", ""):
        return {}
    presets = preset_files(beside)
    preset = presets.get(name.removesuffix("-Instruct"))
    if preset:
        values = {key: value for key, (value, _) in files.load(preset).items()}
        if name.endswith("-Instruct") and str(values.get("tokenizer_path")).startswith("meta-llama/Llama-3.1-"):
            values["tokenizer_path"] += "-Instruct"
        return {key: Setting(value, f"from model_name={name}") for key, value in values.items()}
    with accessing(f"model_name={brief(name)}"):
        if hub.names_a_model(name):
            return huggingface.model_settings(name)
    hint = suggestion(name, presets) or f" The presets are: {', '.join(sorted(presets))}."
    raise InputError(f"model_name={name} is not a preset, a folder or hf://org/name.{hint}")


def named_defaults(file: str, key: str, name: str) -> Settings:
    """Returns the entry `name` of a packaged table of defaults, which the setting `key` selects."""
    table = files.read_yaml(CONFIGS / file)
    if name not in table:
        raise InputError(f"{key}={name} is not supported.{suggestion(name, table)} These are: {', '.join(table)}.")
    return {other: Setting(value, f"from {key}={name}") for other, value in table[name].items()}


def tokenizer_type(given: Settings, model: Settings) -> Settings:
    """Infers tokenizer_type from the name of a tokenizer_path that is JSON, or replaces the model's own tokenizer."""
    if "tokenizer_type" in given or "tokenizer_path" not in given:
        return {}
    name = str(given["tokenizer_path"].value).rpartition("/")[2].lower()
    if name.endswith(".json"):
        return {"tokenizer_type": Setting("huggingface", "from the name of tokenizer_path")}
    if "tokenizer_type" not in model:
        return {}
    if name.endswith(".tiktoken"):
        return {"tokenizer_type": Setting("tiktoken", "from the name of tokenizer_path")}
    pieces = re.fullmatch(r"tokenizer\.(?!json$)[\w.-]+|.*\.model", name)
    return {"tokenizer_type": Setting("sentencepiece", "from the name of tokenizer_path")} if pieces else {}
