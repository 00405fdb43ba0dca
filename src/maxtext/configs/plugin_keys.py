"""Loads the plug-ins that a job names, finds the kinds that its settings choose, and reads their keys."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from maxtext import registry
from maxtext.configs.files import MAX_BYTES, NULLS, Settings, parse_yaml
from maxtext.configs.schema import Config
from maxtext.errors import InputError, brief, suggestion
from maxtext.layers.sizes import ABSENT
from maxtext.registry import Kind
from maxtext.storage import access, buckets
from maxtext.storage.paths import user_path

KEYS = {
    "mixer": "attention_pattern",
    "feed_forward": "feed_forward_type",
    "router": "router_type",
    "residual": "residual_type",
    "sublayer": "extra_sublayers",
    "objective": "objective",
    "optimizer": "opt_type",
    "schedule": "lr_schedule_type",
    "document_transform": "document_transforms",
    "data_format": "grain_file_type",
    "metric_writer": "metric_writers",
}
STACKED = ("mixer", "feed_forward", "sublayer")  # The kinds whose weights are stored under their class's name.
# No plug-in can have one of these names. That of another built-in part is refused only in a model that has both.
RESERVED_STACKS = (
    "attention",
    "global_attention",
    "delta_attention",
    "gated_delta",
    "mlp",
    "moe",
    "layer_scalar",
    "mtp",
)
# Built-in kinds that other keys turn on.
BY_OTHER_KEYS = {
    "moe": "num_experts",
    "json_lines": "metrics_file",
    "tensorboard": "enable_tensorboard",
    "wandb": "enable_wandb",
}
# The files of optimizers/ that are no opt_type.
NOT_OPTIMIZERS = (
    "__init__",
    "amax_history",
    "ema",
    "groups",
    "load_history",
    "rounding",
    "schedules",
    "spikes",
    "weight_decay",
)


def is_file(plugin: str) -> bool:
    return plugin.lower().endswith(".py")


def text_of(path: str) -> bytes:
    if not access.is_file(user_path(path)):
        hint = "Write plugins=[a.py,b.py]" if "," in path else "In a YAML file, a relative path starts from that file"
        raise InputError(f"plugins: {path} does not exist. {hint}.")
    if len(text := buckets.head(user_path(path), MAX_BYTES + 1)) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a plug-in. Make it a package.")
    return text


def optimizer_files() -> dict[str, Path]:
    """Returns the optimizer modules by name. A file that is added to optimizers/ can be an opt_type."""
    folder = Path(__file__).parents[1] / "optimizers"  # Listed, not imported: importing it would load JAX.
    return {path.stem: path for path in sorted(folder.glob("*.py")) if path.stem not in NOT_OPTIMIZERS}


def load(plugins: Sequence[str], opt_type: str) -> tuple[str, ...]:
    """Imports the plug-ins, and returns their names with absolute paths."""
    names = (os.path.abspath(user_path(name)) if is_file(name) and "://" not in name else name for name in plugins)
    for name in (found := tuple(dict.fromkeys(names))):
        if is_file(name):
            registry.load_file(name, text_of(name))
        elif re.fullmatch(r"\w+(\.\w+)*", name):
            registry.load_module(name)
        else:
            raise InputError(f"plugins: {brief(name)} is no .py file and no module. Write plugins=[a.py,b.py].")
    if not registry.find("optimizer", opt_type, found) and opt_type in optimizer_files():
        module = registry.load_module(f"maxtext.optimizers.{opt_type}")  # A file that was added beside our own.
        if not hasattr(module, "build"):
            raise InputError(f"opt_type={opt_type}: {module.__file__} needs a function build. See docs/optimizers.md.")
        options = getattr(module, "Options", None)
        registry.register(Kind("optimizer", opt_type, module.build, options, module.__name__, state_arrays=2))
    return found


def keys(plugins: Sequence[str], unknown: bool) -> set[str]:
    """Returns the keys that plug-ins add. Installed ones are loaded only if a key is `unknown` without them."""
    if unknown:
        registry.load_installed()
    for kind in registry.visible(plugins):
        for key in kind.keys.keys() & Config.model_fields.keys():
            raise InputError(f"{key} is a key of the trainer's, and so cannot be one of {kind}. Rename it there.")
    return {key for kind in registry.visible(plugins) for key in kind.keys}


def in_use(config: Config) -> list[Kind]:
    """Returns the plug-ins' kinds that the settings choose."""
    return [kind for category, name in _chosen(config) if (kind := _found(category, name, config)).module]


def completed(config: Config, given: Settings) -> tuple[Config, list[str]]:
    """Returns the config with all keys of the kinds in use, and phrases for the plug-ins and keys that do nothing."""
    letters = config.attention_pattern.replace(ABSENT, "")
    for letter in dict.fromkeys(letters):  # A shallow model may not reach them all.
        _found("mixer", letter, config)
    kinds = in_use(config)
    _check_stacks(kinds)
    for one, other in itertools.combinations(kinds, 2):
        for key in one.keys.keys() & other.keys.keys() if one.options is not other.options else ():
            raise InputError(f"{key} is a key of both {one} and {other}. Rename one, or give both the same Options.")
    options: dict[str, dict[str, Any]] = {"opt_options": {}, "plugin_options": {}}
    for kind in kinds:
        holder = "opt_options" if kind.category == "optimizer" else "plugin_options"
        values = config.plugin_options | getattr(config, holder) | {key: given[key].value for key in given}
        values = {key: _spelled(key, kind, values[key]) for key in values if key in kind.keys}
        kind.parsed(values)
        # A model's defaults are written out, so that a checkpoint keeps its architecture if they change.
        options[holder] |= (
            json.loads(kind.use(values).values or "{}") if kind.category in registry.IN_THE_MODEL else values
        )
    known = registry.get("optimizer", config.opt_type, config.plugins).keys
    for key in config.opt_options.keys() - known.keys():
        raise InputError(f"opt_type={config.opt_type} has no key {key}.{suggestion(key, known)}")
    owners = {key: kind for kind in registry.visible(config.plugins) for key in kind.keys}
    for key in config.plugin_options.keys() - owners.keys():
        raise InputError(f"plugin_options: no plug-in has the key {key}.{suggestion(key, owners)}")

    used = {*options["opt_options"], *options["plugin_options"]}
    unused = [f"{key} (needs {_choice(owners[key])})" for key in [*given, *config.plugin_options] if key not in used]
    for plugin in config.plugins:
        own = [kind for kind in registry.visible(config.plugins) if kind.source == plugin]
        if own and not any(kind in kinds for kind in own):
            unused.append(f"{plugin} (needs {' or '.join(map(_choice, own))})")
    return config.updated(options), unused


def check_named_model(config: Config, pattern: str) -> None:
    """Refuses a plug-in that has the letter of a built-in mixer in `pattern`, the one that model_name gives."""
    for letter in dict.fromkeys(pattern):
        kind = registry.find("mixer", letter, config.plugins)
        if kind and kind.module and any(each.name == letter for each in registry.built_in("mixer")):
            raise InputError(
                f"model_name={config.model_name} has the built-in mixer {letter}, which {kind} would replace. "
                "Give the plug-in another letter."
            )


def _chosen(config: Config) -> Iterator[tuple[str, str]]:
    yield from (("mixer", letter) for letter in dict.fromkeys(config.layer_letters) if letter != ABSENT)
    yield from (("sublayer", name) for name in dict.fromkeys(config.extra_sublayers))
    if config.has_dense_layers:
        yield "feed_forward", config.feed_forward_type
    if config.num_experts > 1:
        yield "router", config.router_type
    yield "residual", config.residual_type
    yield "objective", config.objective
    yield "optimizer", config.opt_type
    yield "schedule", config.lr_schedule_type
    yield from (("document_transform", name) for name in dict.fromkeys(config.document_transforms))
    if config.dataset_type == "grain":
        yield "data_format", config.grain_file_type.lower()
    yield from (("metric_writer", name) for name in dict.fromkeys(config.metric_writers))


def _found(category: str, name: str, config: Config) -> Kind:
    key = KEYS[category]
    if not registry.find(category, name, config.plugins) or registry.gives_way(category, name):
        registry.load_installed()
    kind = registry.find(category, name, config.plugins)
    if kind and category == "sublayer" and not kind.module:
        raise InputError(f"{key} cannot name {name}, which is built in. Its own keys turn it on.")
    if kind and (kind.module or name not in BY_OTHER_KEYS):
        return kind
    if kind:
        raise InputError(f"{key} cannot name {name}. Set {BY_OTHER_KEYS[name]} instead.")
    known = [each.name for each in registry.visible(config.plugins) if each.category == category]
    known = [each for each in known if each not in BY_OTHER_KEYS]
    setting = f"The {name} in {key}={brief(config.attention_pattern, 80)}" if category == "mixer" else f"{key}={name}"
    choices = f" These are: {', '.join(known)}." if known else ""
    raise InputError(f"{setting} is not supported.{suggestion(name, known)}{choices} plugins=[FILE.py] adds others.")


def _check_stacks(kinds: list[Kind]) -> None:
    """Refuses two parts with one name, as that is also the name of their weights."""
    taken = dict.fromkeys(RESERVED_STACKS, "a built-in part")
    for kind in kinds:
        if kind.category in STACKED:
            name = kind.thing.name
            if name in taken or not name.isidentifier() or re.fullmatch("(pre|post)_(attention|mlp)_norm", name):
                owner = taken.get(name, "a built-in norm, or no identifier")
                raise InputError(f"{name!r}, the name of {kind}, is that of {owner}. Give its class another `name`.")
            taken[name] = str(kind)


def _choice(kind: Kind) -> str:
    return f"a {kind.name} in attention_pattern" if kind.category == "mixer" else f"{KEYS[kind.category]}={kind.name}"


def _spelled(key: str, kind: Kind, value: Any) -> Any:
    """Parses the spellings that pydantic does not: choices that are not text, lists, maps and nulls."""
    annotation = kind.keys[key].annotation
    if not isinstance(value, str) or annotation is str:
        return value
    literals = [each for each in (annotation, *get_args(annotation)) if get_origin(each) is Literal]
    choices = {str(choice): choice for each in literals for choice in get_args(each)}
    if value in choices:
        return choices[value]
    if type(None) in get_args(annotation) and value.lower() in (*NULLS, "auto"):
        return None
    return parse_yaml(value, f"The value of {key}") if value[:1] + value[-1:] in ("[]", "{}") else value
