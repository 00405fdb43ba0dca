"""Reads Hugging Face safetensors. Each device's part of a weight comes straight from the files."""

from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from maxtext.checkpoint.conversion import Affine, conversions
from maxtext.configs import hub
from maxtext.errors import InputError, accessing, brief
from maxtext.families.tensors import usual_name
from maxtext.specs.model import ModelSpec
from maxtext.specs.names import weight_names

FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class Tensor(NamedTuple):
    file: Path
    name: str


def load(source: str, theirs: ModelSpec, ours: ModelSpec, shapes: dict[str, Any]) -> dict[str, jax.Array]:
    """The weights at `source`, in our parametrisation, with the types and shardings of `shapes`."""
    stored, changes = _stored_tensors(source), conversions(theirs, ours)
    grids = {name: tensor_grid(name, names.huggingface, ours) for name, names in weight_names(ours).items()}
    with ExitStack() as stack:
        files = {
            path: stack.enter_context(safe_open(path, "numpy")) for path in {each.file for each in stored.values()}
        }
        tensors = {name: files[each.file].get_slice(each.name) for name, each in stored.items()}
        for name, grid in grids.items():
            for tensor in grid.flat:
                _check(source, tensors, tensor, their_order(name, shapes[name].shape[grid.ndim :]))
    # Old files store RoPE's frequencies, and some store a tied output matrix twice.
    spare = {tensor for tensor in stored if tensor.endswith("inv_freq") or (theirs.tied and tensor == "lm_head.weight")}
    if unused := sorted(set(stored).difference(spare, *(grid.flat for grid in grids.values()))):
        raise InputError(f"{source} has tensors that this model lacks: {brief(', '.join(unused))}. Check model_name.")
    return {
        name: jax.make_array_from_callback(
            shape.shape, shape.sharding, partial(_part, stored, name, grids[name], changes[name], shape.dtype)
        )
        for name, shape in shapes.items()
    }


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


def _part(stored: dict[str, Tensor], name: str, grid: np.ndarray, change: Affine, dtype: Any, index: Any) -> np.ndarray:
    def read(tensor: Tensor) -> np.ndarray:
        with safe_open(tensor.file, "numpy") as file:
            part = file.get_slice(tensor.name)[their_order(name, index[grid.ndim :])].astype(np.float32)
        return change(part.T if name.endswith("kernel") else part).astype(dtype, copy=False)

    wanted = grid[(*index[: grid.ndim], ...)]
    parts = np.stack([read(stored[tensor]) for tensor in wanted.flat])
    return parts.reshape(*wanted.shape, *parts.shape[1:])


def _check(source: str, tensors: dict[str, Any], name: str, shape: tuple[int, ...]) -> None:
    if name not in tensors:
        raise InputError(f"{source} lacks the tensor {name}. Check model_name, and that the folder is complete.")
    dtype, found = tensors[name].get_dtype(), tuple(tensors[name].get_shape())
    if found != shape or dtype not in FLOAT_TYPES:
        raise InputError(
            f"{name} of {source} is {dtype} {found}, where this model needs floats {shape}. "
            f"Set model_name={source}, without overriding its sizes."
        )


def _shards(source: str) -> list[str]:
    with suppress(InputError):  # Offline or through a mirror, a file that does not exist is a failure to fetch.
        if hub.locate(source, "model.safetensors"):
            return ["model.safetensors"]
    index = hub.locate(source, "model.safetensors.index.json")
    shards = hub.read_json(index).get("weight_map") if index else {"": "model.safetensors"}
    if not isinstance(shards, dict):
        raise InputError(f"{index} has no weight_map from tensors to files. Fetch it again.")
    return sorted(set(map(str, shards.values())))


def _stored_tensors(source: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in _shards(source):
        path = hub.locate(source, shard)
        if path is None:
            raise InputError(f"{source} lacks {shard}. Weights are read from safetensors files only.")
        try:
            with accessing(path), safe_open(path, "numpy") as file:
                names = file.keys()
                tensors |= {usual_name(name): Tensor(path, name) for name in names}
        except SafetensorError as error:
            raise InputError(f"{path} is not a whole safetensors file ({brief(error)}). Fetch it again.") from error
    return tensors
