"""Released names that now live elsewhere. They still import from their old modules, and our own code never asks."""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from functools import partial, reduce
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Modules that moved whole.
MODULES = {
    "models.attention": "layers.attention.module",
    "models.delta_attention": "layers.delta_rule.module",
    "models.experts": "layers.experts.module",
    "models.mlp": "layers.mlp.module",
    "models.rope": "layers.attention.rope",
    "models.router": "layers.experts.router",
}
# For each old module, its names by their new module.
NAMES = {
    "checkpoint.hf": {"checkpoint.hf_places": "tensor_grid their_order", "checkpoint.hf_files": "FLOAT_TYPES Tensor"},
    "checkpoint.store": {"checkpoint.restoring": "AVERAGED HISTORY by_name restore restore_weights stored_shapes"},
    "command": {"configs.outputs": "check_writable"},
    "comparison.page": {"comparison.chart": "LEFT BOTTOM MARGIN BUCKETS"},
    "configs.checks": {"configs.data_checks": "tokenizer_problem"},
    "configs.huggingface": {"families.links": "ACTIVATIONS LAYER_TYPES", "families.ropes": "ROPE_TYPES"},
    "configs.schema": {"layers.mlp.keys": "Activation"},
    "configs.values": {"configs.fields": "NULLS"},
    "data.tokenizers": {"data.vocabularies": "RANKS SPLITS USUAL_NAMES Vocabulary"},
    "launch": {"launching.options": "PASSED_ON"},
    "models.delta_attention": {"kernels.delta_rule": "FORGET"},
    "models.stages": {"models.scan": "nth"},
    "models.weights": {"layers.table": "TRUNCATED_STD matrix_init"},
    "specs.model": {"layers.attention.keys": "Llama3Scaling RopeSpec YarnScaling", "layers.experts.keys": "PoolSpec"},
    "specs.names": {"families.tensors": "OWN_NAMES own_name"},
}


def _now(name: str) -> Any:
    return pkgutil.resolve_name(f"maxtext.{name}")


def _families() -> Any:
    return _now("families.catalogue:FAMILIES").items()


def _inverse(name: str) -> dict[str, str]:
    return {ours: theirs for theirs, ours in reversed(_now(f"families.links:{name}").items())}


def _synonyms() -> dict[str, str]:
    return {own: usual for name in ("mixtral", "olmo3moe") for own, usual in dict(_families())[name].tensors.items()}


def _usual_name(tensor: str) -> str:
    return reduce(lambda name, pair: name.replace(*pair), _synonyms().items(), tensor)


# Names that changed, and tables that now follow from others.
DERIVED: dict[str, dict[str, Callable[[], Any]]] = {
    "checkpoint.hf_config": {
        "ACTIVATIONS": partial(_inverse, "ACTIVATIONS"),
        "LAYER_TYPES": partial(_inverse, "LAYER_TYPES"),
        "DENSE": lambda: {name: family.class_name for name, family in _families() if family.routed is not True},
        "ROUTED": lambda: {name: family.class_name for name, family in _families() if family.routed is not False},
    },
    "checkpoint.s3": {"MARKER": lambda: ".folder"},
    "configs.checks": {
        "FILE_TYPES": lambda: tuple(
            kind.name for kind in _now("registry:visible")(()) if kind.category == "data_format"
        )
    },
    "configs.huggingface": {"FAMILIES": lambda: {name: (each.fixed, each.defaults) for name, each in _families()}},
    "specs.names": {"SYNONYMS": _synonyms, "usual_name": lambda: _usual_name},
}


def forward() -> None:
    """Makes Python's imports consult the tables above."""
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "maxtext" or not (old in MODULES or old in NAMES or old in DERIVED):
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        old = self.name.removeprefix("maxtext.")
        if old in MODULES:
            new = vars(importlib.import_module(f"maxtext.{MODULES[old]}"))
            vars(module).update({name: value for name, value in new.items() if not name.startswith("__")})
        else:
            super().exec_module(module)
        vars(module)["__getattr__"] = partial(_lookup, old)


def _lookup(old: str, name: str) -> Any:
    for new, names in NAMES.get(old, {}).items():
        if name in names.split():
            return _now(f"{new}:{name}")
    if name in DERIVED.get(old, {}):
        return DERIVED[old][name]()
    raise AttributeError(f"module 'maxtext.{old}' has no attribute {name!r}")
