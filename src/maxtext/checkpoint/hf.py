"""Reads Hugging Face safetensors. Each device's part of a weight comes straight from the files."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from maxtext.checkpoint.conversion import Affine, conversions
from maxtext.configs import hub
from maxtext.errors import InputError, accessing, brief
from maxtext.specs.model import ModelSpec
from maxtext.specs.names import weight_names

FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


def load(source: str, theirs: ModelSpec, ours: ModelSpec, shapes: dict[str, Any]) -> dict[str, jax.Array]:
    """The weights at `source`, in our parametrisation, with the types and shardings of `shapes`."""
    files, changes = _tensor_files(source), conversions(theirs, ours)
    tensors = {}
    for name, names in weight_names(ours).items():
        layers = range(len(ours.layers) if "{layer}" in names.huggingface else 1)
        tensors[name] = [names.huggingface.format(layer=layer) for layer in layers]
        for tensor in tensors[name]:
            _check(source, files, tensor, _theirs(name, shapes[name].shape))
    # Old files store RoPE's frequencies, and some store a tied output matrix twice.
    spare = {tensor for tensor in files if tensor.endswith("inv_freq") or (theirs.tied and tensor == "lm_head.weight")}
    if unused := sorted(set(files).difference(spare, *tensors.values())):
        raise InputError(f"{source} has tensors that this model lacks: {brief(', '.join(unused))}. Check model_name.")
    return {
        name: jax.make_array_from_callback(
            shape.shape, shape.sharding, partial(_part, files, name, tensors[name], changes[name], shape.dtype)
        )
        for name, shape in shapes.items()
    }


def _theirs(name: str, per_dimension: tuple[Any, ...]) -> tuple[Any, ...]:
    """Our shape or index as theirs: one tensor a layer, and projections as [out, in]."""
    return per_dimension[1:][::-1] if name.startswith("layers.") else per_dimension


def _part(files: dict[str, Path], name: str, tensors: list[str], change: Affine, dtype: Any, index: Any) -> np.ndarray:
    def read(tensor: str) -> np.ndarray:
        with safe_open(files[tensor], "numpy") as file:
            return change(file.get_slice(tensor)[_theirs(name, index)].astype(np.float32)).astype(dtype, copy=False)

    return (
        np.stack([read(tensor).T for tensor in tensors[index[0]]]) if name.startswith("layers.") else read(tensors[0])
    )


def _check(source: str, files: dict[str, Path], tensor: str, shape: tuple[int, ...]) -> None:
    if tensor not in files:
        raise InputError(f"{source} lacks the tensor {tensor}. Check model_name, and that the folder is complete.")
    with safe_open(files[tensor], "numpy") as file:
        stored = file.get_slice(tensor)
        if tuple(stored.get_shape()) != shape or stored.get_dtype() not in FLOAT_TYPES:
            raise InputError(
                f"{tensor} of {source} is {stored.get_dtype()} {tuple(stored.get_shape())}, where this model needs "
                f"floats {shape}. Set model_name={source}, without overriding its sizes."
            )


def _shards(source: str) -> list[str]:
    with suppress(InputError):  # Offline or through a mirror, a file that does not exist is a failure to fetch.
        if hub.locate(source, "model.safetensors"):
            return ["model.safetensors"]
    index = hub.locate(source, "model.safetensors.index.json")
    return sorted(set(hub.read_json(index).get("weight_map", {}).values())) if index else ["model.safetensors"]


def _tensor_files(source: str) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for shard in _shards(source):
        path = hub.locate(source, shard)
        if path is None:
            raise InputError(f"{source} lacks {shard}. Weights are read from safetensors files only.")
        try:
            with accessing(path), safe_open(path, "numpy") as file:
                files |= dict.fromkeys(file.keys(), path)
        except SafetensorError as error:
            raise InputError(f"{path} is not a whole safetensors file ({brief(error)}). Fetch it again.") from error
    return files
