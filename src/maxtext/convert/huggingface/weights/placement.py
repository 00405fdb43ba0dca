"""Where each matrix or vector of our stacked weights lies in Hugging Face's tensors, for import and export alike."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from maxtext.convert.huggingface.families.mapping import Family
from maxtext.convert.huggingface.families.tensors import prediction_name
from maxtext.layers.part import stacks
from maxtext.specs.model import ModelSpec

# The ways to keep all experts' gates and ups in one tensor: as the halves of the rows of [out, in], as the halves of
# the columns of [in, out], or as every other one of those columns.
FUSED = ("rows", "columns", "interleaved")
IN_A_LAYER = "model.layers.{layer}."


class Share(NamedTuple):
    """A weight's part of an axis that several share: a run of places, from `offset`, in each `period`."""

    offset: int
    run: int
    period: int
    axis: int = -1  # Of our weight.

    def theirs(self, ours: slice) -> slice | np.ndarray:
        first, last = (self._place(each) for each in (ours.start, ours.stop - 1))
        if self.run == 1 or last - first == ours.stop - 1 - ours.start:
            return slice(first, last + 1, self.period if self.run == 1 else 1)
        return self._place(np.arange(ours.start, ours.stop))

    def _place(self, ours: Any) -> Any:
        return ours // self.run * self.period + self.offset + ours % self.run


@dataclass(frozen=True)
class Place:
    tensor: str
    transposed: bool = False  # Ours are [in, out].
    expert: tuple[int, int] | None = None  # Its number along the tensor's first axis, and that axis's size.
    share: Share | None = None
    frame: tuple[int, int] = (0, 0)  # The tensor's axes of size 1, before and after ours.

    def ordered(self, per_dimension: tuple[Any, ...]) -> tuple[Any, ...]:
        return per_dimension[::-1] if self.transposed else per_dimension

    def shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        """That of the whole tensor."""
        own = list(ours)
        if share := self.share:
            own[share.axis] = ours[share.axis] // share.run * share.period
        return self._around(own, 1, self.expert and self.expert[1])

    def index(self, ours: tuple[slice, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
        """Into the tensor, for these slices of our matrix or vector of this shape."""
        own: list[Any] = [slice(*part.indices(size)) for part, size in zip(ours, shape, strict=True)]
        if share := self.share:
            own[share.axis] = share.theirs(own[share.axis])
        return self._around(own, 0, self.expert and self.expert[0])

    def _around(self, own: list[Any], framing: int, expert: Any) -> tuple[Any, ...]:
        before, after = ([framing] * count for count in self.frame)
        return *([expert] if self.expert else []), *before, *self.ordered(tuple(own)), *after


def places_of(name: str, template: str, model: ModelSpec, family: Family, fused: str = "") -> np.ndarray:
    """Those that our weight stacks, along the axes of `tensor_grid`. MTP layers that the class lacks have None."""
    weight, is_matrix = name.removeprefix("layers."), name.endswith("kernel")
    usual = Place("", is_matrix, frame=family.framed.get(weight, (0, 0)))
    for joined in (each for each in family.joined(model) if weight in each.weights):
        axis, entries = -1 if is_matrix else 0, stacks(model)[weight.partition(".")[0]].entries
        runs = [entries[each.partition(".")[2]].shape[axis] // joined.groups for each in joined.weights]
        turn, template = joined.weights.index(weight), IN_A_LAYER + joined.tensor
        usual = replace(usual, share=Share(sum(runs[:turn]), runs[turn], sum(runs), axis))

    tensors = tensor_grid(name, template, model)
    places = np.empty(tensors.shape, object)
    for at, tensor in np.ndenumerate(tensors):
        place = replace(usual, tensor=str(tensor))
        if fused and "{expert}" in template and model.moe:
            place = _fused(place, fused, (at[1], tensors.shape[1]), model.moe.mlp_dim)
        if at and (depth := model.owners[weight.partition(".")[0]][at[0]] - len(model.layers)) >= 0:
            own = prediction_name(family.mtp, len(model.layers), depth, place.tensor.split(".", 3)[3])
            places[at] = own and replace(place, tensor=own)
        else:
            places[at] = place
    return places


def _fused(place: Place, how: str, expert: tuple[int, int], width: int) -> Place:
    half = next((number for number, role in enumerate(("gate", "up")) if f".{role}_proj." in place.tensor), None)
    whole = ("down_proj" if half is None else "gate_up_proj") + ("" if place.transposed else "_bias")
    run = 1 if how == "interleaved" else width
    share = None if half is None else Share(half * run, run, 2 * run)
    return Place(re.sub(r"\d+\.\w+_proj\.\w+$", whole, place.tensor), place.transposed and how == "rows", expert, share)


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
