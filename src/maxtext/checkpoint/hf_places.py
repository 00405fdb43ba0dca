"""Where each matrix or vector of our stacked weights lies in Hugging Face's tensors, for import and export alike."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from maxtext.specs.model import ModelSpec

# The ways to keep all experts' gates and ups in one tensor: as the halves of the rows of [out, in], as the halves of
# the columns of [in, out], or as every other one of those columns.
FUSED = ("rows", "columns", "interleaved")


@dataclass(frozen=True)
class Place:
    tensor: str
    transposed: bool = False  # Ours are [in, out].
    expert: tuple[int, int] | None = None  # Its number along the tensor's first axis, and that axis's size.
    half: int | None = None  # 0 for a gate and 1 for an up, which share the tensor's outputs.
    interleaved: bool = False

    def ordered(self, per_dimension: tuple[Any, ...]) -> tuple[Any, ...]:
        return per_dimension[::-1] if self.transposed else per_dimension

    def shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        """That of the whole tensor."""
        own = self.ordered(ours if self.half is None else (*ours[:-1], 2 * ours[-1]))
        return (self.expert[1], *own) if self.expert else own

    def index(self, ours: tuple[slice, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
        """Into the tensor, for these slices of our matrix or vector of this shape."""
        own = [slice(*part.indices(size)) for part, size in zip(ours, shape, strict=True)]
        if self.half is not None:
            start, stop, offset = own[-1].start, own[-1].stop, self.half * shape[-1]
            own[-1] = (
                slice(2 * start + self.half, 2 * stop, 2) if self.interleaved else slice(start + offset, stop + offset)
            )
        return (self.expert[0], *self.ordered(tuple(own))) if self.expert else self.ordered(tuple(own))


def places_of(name: str, template: str, model: ModelSpec, fused: str = "") -> np.ndarray:
    """Those that our weight stacks, along the axes of `tensor_grid`."""
    tensors, is_matrix = tensor_grid(name, template, model), name.endswith("kernel")
    places = np.empty(tensors.shape, object)
    for at, tensor in np.ndenumerate(tensors):
        if not fused or "{expert}" not in template:
            places[at] = Place(str(tensor), is_matrix)
            continue
        half = next((number for number, role in enumerate(("gate", "up")) if f".{role}_proj." in tensor), None)
        whole = ("down_proj" if half is None else "gate_up_proj") + ("" if is_matrix else "_bias")
        expert, transposed = (at[1], tensors.shape[1]), is_matrix and fused == "rows"
        places[at] = Place(
            re.sub(r"\d+\.\w+_proj\.\w+$", whole, tensor), transposed, expert, half, fused == "interleaved"
        )
    return places


def plain_place(name: str) -> np.ndarray:
    """A whole weight under its own name."""
    return np.array(Place(name), object)


def tensor_grid(name: str, template: str, model: ModelSpec) -> np.ndarray:
    """The names of the tensors that our weight stacks: one, one a layer, or one a layer and expert."""
    if "{layer}" not in template:
        return np.array(template)
    layers = model.owners[name.split(".")[1]]
    if "{expert}" in template and model.moe:
        return np.array([[template.format(layer=n, expert=e) for e in range(model.moe.experts)] for n in layers])
    return np.array([template.format(layer=layer) for layer in layers])


def their_order(name: str, per_dimension: tuple[Any, ...]) -> tuple[Any, ...]:
    """Our shape or index of one tensor as theirs, in which projections are [out, in]."""
    return per_dimension[::-1] if name.endswith("kernel") else per_dimension
