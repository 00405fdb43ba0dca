"""The settings that `model_name`, `decoder_block` and `conventions` stand for."""

from pathlib import Path

from maxtext import storage
from maxtext.configs import files, hub, huggingface
from maxtext.configs.files import CONFIGS, Setting, Settings
from maxtext.errors import InputError, accessing, brief, suggestion


def preset_files(beside: Path) -> dict[str, Path]:
    """A preset is looked for in models/ beside the user's config file, one folder up, in the package, then here."""
    folders = [beside / "models", beside.absolute().parent / "models", CONFIGS / "models", Path("models")]
    found = (path for folder in reversed(folders) for path in storage.children(folder))
    return {path.stem: path for path in found if path.suffix == ".yml"}


def model_settings(name: str, beside: Path) -> Settings:
    if name in ("default", ""):
        return {}
    presets = preset_files(beside)
    preset = presets.get(name.removesuffix("-Instruct"))
    if preset:
        return {key: Setting(value, f"from model_name={name}") for key, (value, _) in files.load(preset).items()}
    with accessing(f"model_name={brief(name)}"):
        if hub.names_a_model(name):
            return huggingface.model_settings(name)
    hint = suggestion(name, presets) or f" The presets are: {', '.join(sorted(presets))}."
    raise InputError(f"model_name={name} is not a preset, a folder or hf://org/name.{hint}")


def named_defaults(file: str, key: str, name: str) -> Settings:
    """The entry `name` of a packaged table of defaults, chosen by the setting `key`."""
    table = files.read_yaml(CONFIGS / file)
    if name not in table:
        raise InputError(f"{key}={name} is not supported.{suggestion(name, table)} These are: {', '.join(table)}.")
    return {other: Setting(value, f"from {key}={name}") for other, value in table[name].items()}
