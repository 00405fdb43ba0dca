"""Everything that a plug-in imports. docs/plugins.md explains it, and examples/ shows it. No JAX is imported.

Each decorator takes the name by which settings select the kind, and optionally a pydantic class of its own keys.
"""

import inspect
import re
from collections.abc import Callable
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel

from maxtext import registry
from maxtext.layers.attention.spec import Attention
from maxtext.layers.delta_rule.spec import DeltaRule
from maxtext.layers.mlp.spec import Mlp
from maxtext.layers.part import Buffer, FeedForward, Mixer, Output, Part, Residual, Route, Router
from maxtext.layers.statistics import Loss, Max, Mean, Sum
from maxtext.layers.table import Init, Norm, Projection, Weight, matrix_init
from maxtext.specs.objective import Objective

__all__ = [
    "Attention",
    "Buffer",
    "DeltaRule",
    "FeedForward",
    "Init",
    "Loss",
    "Max",
    "Mean",
    "Mixer",
    "Mlp",
    "Norm",
    "Objective",
    "Output",
    "Part",
    "Projection",
    "Residual",
    "Route",
    "Router",
    "Sum",
    "Weight",
    "data_format",
    "document_transform",
    "feed_forward",
    "matrix_init",
    "metric_writer",
    "mixer",
    "objective",
    "optimizer",
    "residual",
    "router",
    "schedule",
    "sublayer",
]
T = TypeVar("T")
Options = type[BaseModel] | None


def mixer(letter: str, options: Options = None) -> Callable[[T], T]:
    """Registers a subclass of `Mixer`, which that letter in attention_pattern selects."""
    if not isinstance(letter, str) or not re.fullmatch("[A-Z]", letter):
        raise ValueError('a mixer needs one capital letter, as in @plugins.mixer("C")')
    return _decorator("mixer", letter, options, Mixer)


def feed_forward(name: str, options: Options = None) -> Callable[[T], T]:
    """Registers a subclass of `FeedForward`, which feed_forward_type=NAME puts in place of the dense layers' MLP."""
    return _decorator("feed_forward", name, options, FeedForward)


def router(name: str, options: Options = None) -> Callable[[T], T]:
    """Registers a subclass of `Router`, which router_type=NAME selects."""
    return _decorator("router", name, options, Router)


def sublayer(name: str, options: Options = None) -> Callable[[T], T]:
    """Registers a subclass of `Part`, which extra_sublayers=[NAME] adds to the layers."""
    return _decorator("sublayer", name, options, Part)


def residual(name: str, options: Options = None) -> Callable[[T], T]:
    """Registers a subclass of `Residual`, which residual_type=NAME selects."""
    return _decorator("residual", name, options, Residual)


def objective(name: str, options: Options = None) -> Callable[[T], T]:
    """Registers a subclass of `Objective`, which objective=NAME selects."""
    return _decorator("objective", name, options, Objective)


def optimizer(name: str, options: Options = None, state_arrays: float = 2) -> Callable[[T], T]:
    """Registers a function that builds the optimizer opt_type=NAME. `plan` counts `state_arrays` for each weight."""
    return _decorator("optimizer", name, options, state_arrays=state_arrays)


def schedule(name: str, options: Options = None) -> Callable[[T], T]:
    """Registers a function that builds a learning-rate schedule, which lr_schedule_type=NAME selects."""
    return _decorator("schedule", name, options)


def document_transform(name: str, options: Options = None) -> Callable[[T], T]:
    """Registers a function that rewrites each training document, which document_transforms=[NAME] selects."""
    return _decorator("document_transform", name, options)


def data_format(name: str, options: Options = None) -> Callable[[T], T]:
    """Registers a function from a file to its documents, which grain_file_type=NAME selects."""
    return _decorator("data_format", name, options)


def metric_writer(name: str, options: Options = None) -> Callable[[T], T]:
    """Registers a generator that yields a function of a step and its record, which metric_writers=[NAME] selects."""
    return _decorator("metric_writer", name, options)


def _decorator(
    category: str, name: str, options: Options, base: Any = None, state_arrays: float | None = None
) -> Callable[[T], T]:
    if category != "mixer" and not (isinstance(name, str) and re.fullmatch("[a-z][a-z0-9_]*", name)):
        raise ValueError(f'it needs a name of small letters, digits and _, as in @plugins.{category}("my_name")')
    if options is not None and not (isinstance(options, type) and issubclass(options, BaseModel)):
        raise TypeError("options must be a subclass of pydantic.BaseModel")

    for key, field in options.model_fields.items() if options else ():
        if field.alias or field.validation_alias:
            raise TypeError(f"the key {key} has an alias, and a key is known only by its name")

    def decorate(thing: Any) -> Any:
        if base and not (isinstance(thing, type) and issubclass(thing, base)):
            raise TypeError(f"{thing.__name__} must be a subclass of plugins.{base.__name__}")
        if base and thing.forward is base.forward:
            parameters = ", ".join(inspect.signature(base.forward).parameters)
            raise TypeError(f"{thing.__name__} needs a method forward({parameters})")
        if base and thing.__init__ is not base.__init__:
            raise TypeError(f"{thing.__name__} must have no __init__. It gets the values of its keys as self.options")
        opens = category == "metric_writer" and inspect.isgeneratorfunction(thing)
        target = contextmanager(thing) if opens else thing
        registry.register(registry.Kind(category, name, target, options, thing.__module__, state_arrays))
        return thing

    return decorate
