"""Turns a part's table of weights into an nnx module, and calls the part with it."""

from typing import TYPE_CHECKING, Any

from flax import nnx

from maxtext import registry
from maxtext.layers.part import Output, Part
from maxtext.layers.table import Entry, Norm, Projection, Table, Weight
from maxtext.models.linear import Linear
from maxtext.models.norm import RMSNorm
from maxtext.models.weights import declare
from maxtext.specs.model import ModelSpec


class Declared(nnx.Module):
    """Has an attribute for each name in a table: a `Linear`, an `RMSNorm`, an `nnx.Param`, or a module of more."""

    def __init__(self, spec: ModelSpec, table: Table) -> None:
        for name, entry in table.items():
            setattr(self, name, _declared(spec, entry))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def run_forward(part: Part, *arguments: Any) -> Output:
    """Calls a part's `forward`, and reports an exception in a plug-in by its file and line."""
    with registry.plugin_errors():
        result = part.forward(*arguments)
    return result if isinstance(result, Output) else Output(result)


def check_shape(method: Any, array: Any, shape: tuple[int, ...], what: str = "an array") -> None:
    """Refuses something that a part's method returned, unless it is an array of this shape."""
    if (found := getattr(array, "shape", type(array).__name__)) != shape:
        raise registry.fault(method, f"it must give {what} of shape {shape}, and gave {found}")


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
