"""Turns a part's table of weights into an nnx module."""

import pkgutil
from typing import TYPE_CHECKING, Any

from flax import nnx
from jax import Array

from maxtext import registry
from maxtext.layers.part import Part
from maxtext.layers.table import Entry, Norm, Projection, Table, Weight
from maxtext.models.context import Context
from maxtext.models.linear import Linear
from maxtext.models.norm import RMSNorm
from maxtext.models.weights import declare
from maxtext.specs.model import ModelSpec


class Declared(nnx.Module):
    """Has an attribute for each name in a table: a `Linear`, an `RMSNorm`, an `nnx.Param`, or a module of more."""

    def __init__(self, spec: ModelSpec, table: Table, **modules: nnx.Module) -> None:
        """`modules` stand for the inner tables of their names."""
        for name, entry in table.items():
            setattr(self, name, modules[name] if name in modules else _declared(spec, entry))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Forwarding(Declared):
    """The module of a part that has a method `forward`."""

    def __init__(self, part: Part) -> None:
        super().__init__(part.model, part.table)
        self._part = part

    def __call__(self, x: Array, context: Context) -> Array:
        return forward(self._part, self, x, context, x.shape).astype(x.dtype)


def module_of(part: Part) -> nnx.Module:
    return pkgutil.resolve_name(part.builder)(part) if part.builder else Forwarding(part)


def forward(part: Part, weights: Declared, x: Array, context: Context, shape: tuple[int, ...]) -> Any:
    """Runs the part, whose result must have this shape. A router's can be a tuple of such arrays."""
    with registry.plugin_errors():
        result = part.forward(weights, x, context)
    several = hasattr(result, "logits")
    for array in [each for each in result if each is not None] if several else [result]:
        if (found := getattr(array, "shape", type(array).__name__)) != shape:
            raise registry.fault(part.forward, f"it must give an array of shape {shape}, and gave {found}")
    return result


def _declared(spec: ModelSpec, entry: Entry | Table) -> Any:
    match entry:
        case Projection():
            return Linear(spec, entry.role, entry.init(spec), entry.bias, **entry.sizes)
        case Norm():
            return RMSNorm(spec, *entry.shape, epsilon=entry.epsilon)
        case Weight():
            return declare(spec, entry.init, entry.dtype, **entry.sizes)
    assert not isinstance(entry, Entry)
    return Declared(spec, entry)
