"""The kinds of part, objective, optimizer and so on that settings can name. No JAX is imported.

Built-in kinds are listed at the end, and plug-ins add theirs through `maxtext.plugins`. A kind from a file is seen
only by the jobs whose `plugins` name that file.
"""

import hashlib
import importlib
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from maxtext.errors import CommandError, InputError, Unavailable, brief, is_retryable, out_of_memory

ENTRY_POINTS = "maxtext.plugins"
IN_THE_MODEL = ("mixer", "feed_forward", "router", "residual", "sublayer")
RESERVED_LETTERS = "GLK"
FROM_FILE = "maxtext_plugin_"  # Starts the name of a module that was loaded by its path.


@dataclass(frozen=True)
class Kind:
    """One registered choice, such as the mixer G or the optimizer adamw."""

    category: str
    name: str
    target: Any  # A class or function, or its "module:name", which is imported when it is first used.
    options: type[BaseModel] | None = None  # Its own keys.
    module: str = ""  # Where a plug-in defined it.
    state_arrays: float | None = None  # For the planner: what an optimizer keeps for each weight.

    @property
    def thing(self) -> Any:
        return pkgutil.resolve_name(self.target) if isinstance(self.target, str) else self.target

    @property
    def keys(self) -> Mapping[str, Any]:
        return self.options.model_fields if self.options else {}

    @property
    def source(self) -> str:
        """The file or module that defined it, as the key `plugins` names that."""
        return _files[self.module].path if self.module in _files else self.module

    @property
    def digest(self) -> str:
        """A hash of the source file's text. It is empty for a kind from a notebook."""
        if self.module in _files:
            return _digest(_files[self.module].text)
        file = Path(getattr(sys.modules.get(self.module), "__file__", None) or "")
        return _digest(file.read_bytes()) if file.is_file() and self.module != "__main__" else ""

    @property
    def record(self) -> dict[str, str]:
        """The description of the kind that a checkpoint stores."""
        return {"category": self.category, "name": self.name, "source": self.source, "digest": self.digest}

    def parsed(self, values: Mapping[str, Any]) -> Any:
        """Returns the kind's options, from those of `values` that are its keys."""
        try:
            with plugin_errors(ValidationError):
                return self.options and self.options(**{key: values[key] for key in values if key in self.keys})
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"])) or self.name
            raise InputError(f"{key}: {problem['msg']}. It is a key of {self}.") from error

    def use(self, values: Mapping[str, Any]) -> "Use":
        """Returns the kind with its options, for a part of the model. A checkpoint must give those back exactly."""
        if not (options := self.parsed(values)):
            return Use(self)
        try:
            use = Use(self, options.model_dump_json())
            lost = [key for key, value in use.options if value != getattr(options, key)]
        except ValueError as error:
            lost = (
                [str(each["loc"][0]) for each in error.errors()] if isinstance(error, ValidationError) else [*self.keys]
            )
        if lost:
            raise InputError(
                f"{', '.join(lost)}: the keys of {self} must come back from JSON as they are. Use finite numbers, "
                "text, lists and maps, and validators that change nothing the second time."
            )
        return use

    def call(self, *arguments: Any, **offered: Any) -> Any:
        """Calls the kind's function, with those of the `offered` arguments that it has a parameter for."""
        signature = inspect.signature(self.thing)
        named = {name: value for name, value in offered.items() if name in signature.parameters}
        try:
            signature.bind(*arguments, **named)
        except TypeError as error:
            raise fault(self.thing, f"it cannot be called ({error}). docs/plugins.md has its arguments") from error
        with plugin_errors():
            return self.thing(*arguments, **named)

    def __str__(self) -> str:
        return f"the {self.category.replace('_', ' ')} {self.name}" + (f" from {self.source}" if self.module else "")


class Use(NamedTuple):
    """A kind with the values of its keys. They are JSON, so that a model's spec can be hashed and compared."""

    kind: Kind
    values: str = ""

    @property
    def options(self) -> Any:
        return self.kind.options and self.kind.options.model_validate_json(self.values)


class _File(NamedTuple):
    path: str
    text: bytes


_kinds: dict[tuple[str, str, str], Kind] = {}
_files: dict[str, _File] = {}  # By the name of the module.
_modules: set[str] = set()  # Those of plug-ins, whose faults are reported by file and line.


def register(kind: Kind) -> None:
    """Adds a kind. A module that runs again, as a notebook's cell does, replaces its earlier kind of that name."""
    if kind.module and (kind.category, kind.name, "") in _kinds and not gives_way(kind.category, kind.name):
        raise ValueError(f"{_kinds[kind.category, kind.name, '']} is built in. Choose another name")
    if kind.module in _files and (kind.category, kind.name, kind.module) in _kinds:
        raise ValueError(f"this file has another {kind.category} named {kind.name}. Rename one")
    _kinds[kind.category, kind.name, kind.module] = kind
    _modules.update(filter(None, [kind.module]))


def visible(plugins: Sequence[str]) -> list[Kind]:
    """Returns the kinds that a job with these `plugins` can name. Nothing is imported."""
    named = {_module_of(path) for path in plugins}
    return [kind for kind in _kinds.values() if kind.module not in _files or kind.module in named]


def built_in(category: str) -> list[Kind]:
    return [kind for kind in _kinds.values() if kind.category == category and not kind.module]


def find(category: str, name: str, plugins: Sequence[str] = ()) -> Kind | None:
    found = [kind for kind in visible(plugins) if (kind.category, kind.name) == (category, name)]
    if len(found) > 1 and gives_way(category, name):
        found = [kind for kind in found if kind.module]
    if len(found) > 1:
        raise InputError(f"Both {found[0]} and {found[1]} are loaded. Rename one, or remove it from plugins.")
    return found[0] if found else None


def get(category: str, name: str, plugins: Sequence[str] = ()) -> Kind:
    """Returns a kind that must exist, as the config's checks have found it."""
    if kind := find(category, name, plugins):
        return kind
    raise InputError(f"There is no {category.replace('_', ' ')} {name}. Name the file that has it in plugins.")


def load_file(path: str, text: bytes) -> None:
    """Runs a plug-in's file, unless this same text has already run."""
    name = _module_of(path)
    if _files.get(name) == (path, text) and name in sys.modules:
        return
    for key in [key for key in _kinds if key[2] == name]:
        del _kinds[key]
    _files[name], module = _File(path, text), ModuleType(name)
    _modules.add(name)
    module.__file__, sys.modules[name] = path, module
    try:
        with plugin_errors():
            exec(compile(text, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise


def load_module(name: str) -> ModuleType:
    _modules.add(name)
    try:
        with plugin_errors():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"plugins: there is no module {name}. Install it, or give a path that ends in .py.") from error


@cache
def load_installed() -> None:
    """Imports the plug-ins that installed packages offer as entry points."""
    from importlib import metadata  # Slow, and needed only where a setting names something unknown.

    for entry in metadata.entry_points(group=ENTRY_POINTS):
        load_module(entry.module)


@contextmanager
def plugin_errors(*spared: type[Exception]) -> Iterator[None]:
    """Turns an exception that a plug-in's code raised, or passed on, into an error with its file and line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (CommandError, *spared)):
            raise
        frames = traceback.walk_tb(error.__traceback__)
        places = [(at.f_code.co_filename, line) for at, line in frames if at.f_globals.get("__name__") in _modules]
        what = str(error)
        if isinstance(error, SyntaxError):
            places, what = [(error.filename or "a plug-in", error.lineno or 1)], error.msg
        if not places or out_of_memory(error):
            raise
        message = f"{places[-1][0]}, line {places[-1][1]}: {type(error).__name__}: {brief(what, 400).rstrip('.')}."
        raise (Unavailable if is_retryable(error) else InputError)(message) from error


def fault(function: Any, problem: str) -> InputError:
    """Returns the error for a plug-in's function that ran, but gave something that cannot be used."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    place = f"{code.co_filename}, line {code.co_firstlineno}" if code else function.__module__
    return InputError(f"{place}: {function.__qualname__}: {problem}.")


def gives_way(category: str, name: str) -> bool:
    """Returns whether a plug-in may take the place of the built-in kind of this name. Only G, L and K are reserved."""
    return category == "mixer" and name not in RESERVED_LETTERS


def _module_of(path: str) -> str:
    return FROM_FILE + _digest(path.encode(errors="replace"))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


_OPTIMIZERS = ("adam_pax", "adamw", "muon", "schedule_free_adamw", "sgd")
_FORMATS = ("text", "jsonl", "parquet", "arrayrecord", "tfrecord", "mmap")
# A built-in sublayer, or variant of a mixer, feed-forward block or residual scheme,
# is turned on by keys of its own, which its `in_layer` reads.
for _category, _name, _target in (
    ("mixer", "G", "layers.attention.spec:Attention"),
    ("mixer", "L", "layers.attention.spec:Attention"),
    ("mixer", "K", "layers.delta_rule.spec:DeltaRule"),
    ("mixer", "M", "layers.mamba.spec:Mamba"),
    ("mixer_variant", "sparse_attention", "layers.sparse_attention.spec:SparseAttention"),
    ("feed_forward", "mlp", "layers.mlp.spec:Mlp"),
    ("feed_forward", "moe", "layers.moe.spec:MixtureOfExperts"),
    ("router", "linear", "layers.router.spec:LinearRouter"),
    ("router", "normed", "layers.router.spec:NormedRouter"),
    ("mixer_variant", "kv_source", "layers.kv_sharing.spec:KvSource"),
    ("mixer_variant", "kv_reuse", "layers.kv_sharing.spec:KvReuse"),
    ("feed_forward_variant", "wide_mlp", "layers.kv_sharing.spec:WideMlp"),
    ("sublayer", "per_layer_embedding", "layers.per_layer_embedding.spec:PerLayerEmbedding"),
    ("sublayer", "layer_scalar", "layers.residual.spec:LayerScalar"),
    ("residual", "plain", "layers.residual.spec:PlainResidual"),
    ("residual_variant", "mhc", "layers.hyper_connections.spec:ManifoldHyperConnections"),
    ("mixer_variant", "compressed_attention", "layers.compressed_attention.spec:CompressedAttention"),
    ("residual_variant", "gated_residual", "layers.gated_residual.spec:GatedResidual"),
    ("mixer_variant", "block_sparse_attention", "layers.block_sparse_attention.spec:BlockSparseAttention"),
    ("sublayer", "ngram", "layers.ngram.spec:Ngram"),
    ("objective", "cross_entropy", "specs.objective:Objective"),
    *(("optimizer", name, f"optimizers.{name}:build") for name in _OPTIMIZERS),
    *(("schedule", name, f"optimizers.schedules:{name}") for name in ("cosine", "linear", "wsd", "constant")),
    *(("data_format", name, f"data.readers.formats:open_{name}") for name in _FORMATS),
    ("metric_writer", "json_lines", "metrics.json_lines:json_lines"),
    ("metric_writer", "tensorboard", "metrics.writers:tensorboard"),
    ("metric_writer", "wandb", "metrics.weights_and_biases:writer"),
):
    register(Kind(_category, _name, f"maxtext.{_target}"))
