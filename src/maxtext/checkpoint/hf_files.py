"""The tensors in a folder of safetensors files, as a text model's and as floats, however they were saved."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from maxtext.configs import hub
from maxtext.errors import InputError, accessing, brief

FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
# What multimodal classes put before the names of their text model, in transformers 4 and 5.
WRAPPED = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)  # The value of each 4 bits.


class Tensor(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""

    def read(self, index: tuple[Any, ...]) -> np.ndarray:
        """`index` has a number or a slice for each of the first dimensions."""
        plain = tuple(slice(part.start, part.stop) if isinstance(part, slice) else part for part in index)
        with accessing(self.file), safe_open(self.file, "numpy") as file:
            part = file.get_slice(self.name)[plain]
        return part[tuple(slice(None, None, each.step) for each in index if isinstance(each, slice))]


class Mxfp4(NamedTuple):
    """[expert, in, out], stored as [expert, out, block, 16]: two numbers a byte, and a power of two for each block."""

    blocks: Tensor
    scales: Tensor
    dtype: str = "F32"

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, blocks, size = self.blocks.shape
        return experts, 2 * blocks * size, outputs

    def read(self, index: tuple[Any, ...]) -> np.ndarray:
        expert, inputs, outputs = index
        blocks, scales = self.blocks.read((expert, outputs)), self.scales.read((expert, outputs))
        values = FP4[np.stack([blocks & 15, blocks >> 4], -1)].reshape(*scales.shape, -1)
        return np.ldexp(values, scales[..., None].astype(np.int32) - 127).reshape(len(blocks), -1).T[inputs]


def stored_tensors(source: str) -> dict[str, Tensor | Mxfp4]:
    found: dict[str, Any] = {}
    for shard in _shards(source):
        for tensor in _tensors_in(source, shard):
            name = tensor.name
            for prefix, plain in WRAPPED.items():
                name = re.sub(prefix, plain, name)
            if found.setdefault(name, tensor) is not tensor:
                raise InputError(f"{source} has the tensor {name} twice: in {found[name].file.name} and {shard}.")
    for name in [name.removesuffix("_blocks") for name in found if name.endswith("_blocks")]:
        blocks, scales = found.pop(f"{name}_blocks"), found.pop(f"{name}_scales", None)
        if not scales or (blocks.dtype, scales.dtype, len(blocks.shape), blocks.shape[:3]) != (
            "U8",
            "U8",
            4,
            scales.shape,
        ):
            raise InputError(f"{name}_blocks of {source} is not MXFP4 with its {name}_scales. Fetch the model again.")
        found[name] = Mxfp4(blocks, scales)
    return found


def _tensors_in(source: str, shard: str) -> list[Tensor]:
    path = hub.locate(source, shard)
    if path is None:
        raise InputError(f"{source} lacks {shard}. Weights are read from safetensors files only.")
    try:
        with accessing(path), safe_open(path, "numpy") as file:
            names = file.keys()
            parts = {name: file.get_slice(name) for name in names}
            return [Tensor(path, name, tuple(part.get_shape()), part.get_dtype()) for name, part in parts.items()]
    except SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file ({brief(error)}). Fetch it again.") from error


def _shards(source: str) -> list[str]:
    with suppress(InputError):  # Offline or through a mirror, a file that does not exist is a failure to fetch.
        if hub.locate(source, "model.safetensors"):
            return ["model.safetensors"]
    index = hub.locate(source, "model.safetensors.index.json")
    shards = hub.read_json(index).get("weight_map") if index else {"": "model.safetensors"}
    if not isinstance(shards, dict):
        raise InputError(f"{index} has no weight_map from tensors to files. Fetch it again.")
    return sorted(set(map(str, shards.values())))
