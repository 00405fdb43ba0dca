"""Where each matrix or vector of our stacked weights lies in Hugging Face's tensors, for import and export alike."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from maxtext.convert.huggingface.families.mapping import Family
from maxtext.convert.huggingface.families.tensors import mtp_tensor_name
from maxtext.layers.stacks import stacks
from maxtext.specs.model import ModelSpec

# The ways to keep all experts' gates and ups in one tensor: as the halves of the rows of [out, in], as the halves of
# the columns of [in, out], or as every other one of those columns.
FUSED = ("rows", "columns", "interleaved")
IN_A_LAYER = "model.layers.{layer}."


class AxisShare(NamedTuple):
    """A weight's part of an axis that several weights share: `run` entries from `offset`, in each `period`."""

    offset: int
    run: int
    period: int
    axis: int = -1  # The axis of our weight that is shared.

    def theirs(self, ours: slice) -> slice | np.ndarray:
        """Returns the positions in the shared axis of a slice of our weight."""
        first, last = (self._position(item) for item in (ours.start, ours.stop - 1))
        if self.run == 1 or last - first == ours.stop - 1 - ours.start:
            return slice(first, last + 1, self.period if self.run == 1 else 1)
        return self._position(np.arange(ours.start, ours.stop))

    def _position(self, ours: Any) -> Any:
        return ours // self.run * self.period + self.offset + ours % self.run


@dataclass(frozen=True)
class TensorLocation:
    """Where one matrix or vector of our weights lies in a Hugging Face tensor."""

    tensor: str
    transposed: bool = False  # Ours are [in, out].
    expert: tuple[int, int] | None = None  # Its number along the tensor's first axis, and that axis's size.
    share: AxisShare | None = None
    unit_axes: tuple[int, int] = (0, 0)  # The tensor's axes of size 1, before and after ours.

    def ordered(self, per_dimension: tuple[Any, ...]) -> tuple[Any, ...]:
        """Reorders one value for each dimension from our order to the tensor's."""
        return per_dimension[::-1] if self.transposed else per_dimension

    def shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the whole tensor, given that of our matrix or vector."""
        own = list(ours)
        if share := self.share:
            own[share.axis] = ours[share.axis] // share.run * share.period
        return self._with_outer_axes(own, 1, self.expert and self.expert[1])

    def index(self, ours: tuple[slice, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
        """Returns the index into the tensor for the slices `ours` of our matrix or vector, which has `shape`."""
        own: list[Any] = [slice(*part.indices(size)) for part, size in zip(ours, shape, strict=True)]
        if share := self.share:
            own[share.axis] = share.theirs(own[share.axis])
        return self._with_outer_axes(own, 0, self.expert and self.expert[0])

    def _with_outer_axes(self, own: list[Any], framing: int, expert: Any) -> tuple[Any, ...]:
        before, after = ([framing] * count for count in self.unit_axes)
        return *([expert] if self.expert else []), *before, *self.ordered(tuple(own)), *after


def locations_of(name: str, template: str, model: ModelSpec, family: Family, fused: str = "") -> np.ndarray:
    """Returns the location of each matrix or vector that our weight stacks, along the axes of `tensor_grid`.

    The entries are None for MTP layers that the class lacks.
    """
    weight, is_matrix = name.removeprefix("layers."), name.endswith("kernel")
    usual = TensorLocation("", is_matrix, unit_axes=family.unit_axes.get(weight, (0, 0)))
    for joined in family.joined(model):
        if weight not in joined.weights:
            continue
        axis, entries = -1 if is_matrix else 0, stacks(model)[weight.partition(".")[0]].entries
        runs = [entries[item.partition(".")[2]].shape[axis] // joined.groups for item in joined.weights]
        turn, template = joined.weights.index(weight), IN_A_LAYER + joined.tensor
        usual = replace(usual, share=AxisShare(sum(runs[:turn]), runs[turn], sum(runs), axis))

    tensors = tensor_grid(name, template, model)
    locations = np.empty(tensors.shape, object)
    for at, tensor in np.ndenumerate(tensors):
        location = replace(usual, tensor=str(tensor))
        if fused and "{expert}" in template and model.moe:
            location = _fused(
                location, fused, (at[1], tensors.shape[1]), model.moe.mlp_dim, len(model.activations) == 2
            )
        depth = model.owners[weight.partition(".")[0]][at[0]] - len(model.layers) if at else -1
        if depth >= 0:
            mtp_name = mtp_tensor_name(family.mtp, len(model.layers), depth, location.tensor.split(".", 3)[3])
            locations[at] = mtp_name and replace(location, tensor=mtp_name)
        else:
            locations[at] = replace(location, tensor=family.saved_name(location.tensor))
    return locations


def _fused(location: TensorLocation, how: str, expert: tuple[int, int], width: int, gated: bool) -> TensorLocation:
    """Moves one expert's location into the tensor that holds all experts, in the layout `how` of FUSED."""
    role = next((role for role in ("gate", "up") if f".{role}_proj." in location.tensor), "down")
    whole, share = experts_tensor(role, how, width, gated)
    whole += "" if location.transposed else "_bias"
    return TensorLocation(
        re.sub(r"\d+\.\w+_proj\.\w+$", whole, location.tensor), location.transposed and how == "rows", expert, share
    )


def experts_tensor(role: str, how: str, width: int, gated: bool) -> tuple[str, AxisShare | None]:
    """Returns the tensor that holds the gate, up or down matrices of all experts, and their share of its outputs."""
    if role == "down" or not gated:
        return f"{role}_proj", None
    run = 1 if how == "interleaved" else width
    return "gate_up_proj", AxisShare(run * (role == "up"), run, 2 * run)


def plain_location(name: str) -> np.ndarray:
    """Returns the location of a whole weight that is stored under its own name."""
    return np.array(TensorLocation(name), object)


def tensor_grid(name: str, template: str, model: ModelSpec) -> np.ndarray:
    """Returns the names of the tensors that our weight stacks: one, one a layer, or one a layer and expert."""
    if "{layer}" not in template:
        return np.array(template)
    layers = model.owners[name.split(".")[1]]
    if "{expert}" in template and model.moe:
        return np.array([[template.format(layer=n, expert=e) for e in range(model.moe.experts)] for n in layers])
    return np.array([template.format(layer=layer) for layer in layers])
