"""Finds and reads YAML config files.

Values stay the text that was typed. The schema gives them their types, so `run_name: 007` and `1e-7` both survive.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from maxtext.errors import InputError, brief, note
from maxtext.storage import access, buckets
from maxtext.storage.paths import user_path
from maxtext.storage.text import read_text

_PACKAGE = Path(__file__).parent
# A wheel carries the top-level configs folder inside this package.
CONFIGS = _PACKAGE if (_PACKAGE / "base.yml").exists() else _PACKAGE.parents[2] / "configs"
MAXTEXT_FOLDERS = ("src/maxtext/configs/", "src/MaxText/configs/", "MaxText/configs/", "maxtext/configs/", "configs/")
MAX_BYTES = 2**20
MAX_DEPTH = 8
MAX_PARENTS = 100
# The keys of a group say the same thing in different units.
EXCLUSIVE_KEYS = (
    ("total_tokens", "steps"),
    ("global_batch_size", "gradient_accumulation_steps"),
    ("batch_phase_tokens", "batch_phase_steps"),
    ("warmup_tokens", "warmup_steps", "warmup_steps_fraction"),
    ("wsd_decay_tokens", "wsd_decay_steps", "wsd_decay_steps_fraction"),
)
NULLS = ("", "none", "null", "~")
MIXTURE_KEYS = ("grain_train_files", "grain_train_mixture_config_path", "olmo_train_files", "hf_train_files")


class Setting(NamedTuple):
    """Holds a key's value as it was typed, and where it was set."""

    value: Any
    origin: str  # Completes "steps=ten (...)".

    @property
    def in_file(self) -> bool:
        return self.origin.startswith("in ")


Settings = dict[str, Setting]


class _Loader(yaml.BaseLoader):
    """Refuses a key that is given twice, deep nesting, and aliases that can grow without bound."""

    depth = aliased = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        alias, mark = self.check_event(yaml.AliasEvent), self.peek_event().start_mark
        if self.depth == MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        if alias and not isinstance(node, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="an alias can only stand for a single value", problem_mark=mark)
        self.aliased += len(node.value) if alias else 0
        if self.aliased > MAX_BYTES:
            raise yaml.MarkedYAMLError(problem=f"aliases stand for over {MAX_BYTES:,} characters", problem_mark=mark)
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice; keep one", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, source: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line} is not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {brief(error)}.") from error


def read_yaml(path: Path) -> dict[str, Any]:
    content = parse_yaml(read_text(path, MAX_BYTES), path) or {}
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold lines of the form `key: value`.")
    return content


def read_table(path: Path) -> Any:
    """Reads one of the package's own YAML files, with YAML's types and not as text."""
    return yaml.load(path.read_text(encoding="utf-8"), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def find(name: str, beside: Path = Path()) -> Path:
    """Returns the path of the config file `name`, looking in the folder `beside` and then in the packaged configs."""
    if "://" in name:
        return buckets.local_copy(user_path(name))
    packaged = next((name.removeprefix(folder) for folder in MAXTEXT_FOLDERS if name.startswith(folder)), name)
    for path in (beside / user_path(name), CONFIGS / packaged):
        if access.is_file(path):
            return path
    raise InputError(f"Config file {name} does not exist in {beside.absolute()} or {CONFIGS}. Check the path.")


def load(path: Path, children: tuple[Path, ...] = ()) -> Settings:
    """Returns a file's settings layered over its `base_config` parents. base.yml is left out, as it underlies all."""
    if path.resolve() in children:
        raise InputError(f"base_config of {children[-1]} leads back to {path}. Remove the loop.")
    if path.resolve() == (CONFIGS / "base.yml").resolve():
        return {}
    if len(children) > MAX_PARENTS:
        raise InputError(f"{children[0]} has over {MAX_PARENTS} base_config files above it, the limit. Merge some.")
    content = read_yaml(path)
    parent = str(content.pop("base_config", ""))
    if isinstance(named := content.get("plugins"), str | list):
        content["plugins"] = (
            [_plugin_path(path, name) for name in named] if isinstance(named, list) else _plugin_path(path, named)
        )
    inherited = load(find(parent, path.parent), (*children, path.resolve())) if parent else {}
    return layered(inherited, {key: Setting(value, f"in {path}") for key, value in content.items()})


def layered(weaker: Settings, stronger: Settings) -> Settings:
    """Merges two sources of settings. A key also displaces its exclusive keys, as steps=20 does total_tokens."""
    merged = weaker | stronger
    for tokens, *others in EXCLUSIVE_KEYS:
        pairs = [(tokens, other) for other in others] + [(other, tokens) for other in others]
        for old, new in pairs:
            if is_set(stronger, new) and old not in stronger and is_set(merged, old):
                note(f"without effect here: {old} ({merged.pop(old).origin}), as {new} takes its place")
    mixture = next((key for key in MIXTURE_KEYS if is_set(stronger, key)), None)
    overrides = mixture and is_set(merged, "anneal_tokens") and "mixture_phases" not in stronger
    phases = merged.pop("mixture_phases", None) if overrides else None
    if phases and phases.value:
        note(f"without effect here: mixture_phases ({phases.origin}), as this anneal has its own {mixture}")
    return merged


def is_set(settings: Settings, key: str) -> bool:
    return key in settings and str(settings[key].value).strip().lower() not in (*NULLS, "auto", "[]")


def _plugin_path(file: Path, plugin: Any) -> Any:
    """Resolves a plug-in's relative path against the folder of the config file that names it."""
    relative = isinstance(plugin, str) and plugin.lower().endswith(".py") and not re.match(r"[~/$]|\w+://", plugin)
    return str(file.absolute().parent / plugin) if relative else plugin
