"""Reads the tensors of a folder of safetensors files, under a text model's names. Quantized ones become floats."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from maxtext.configs import huggingface
from maxtext.errors import InputError, accessing, brief
from maxtext.storage import hub

FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
INTEGER_TYPES = ("I64", "I32")
# safetensors gives NumPy no 8-bit floats.
BYTE_FLOATS = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
EXPONENT_TYPES = ("F8_E8M0", "U8")  # A scale of either type is 2 ** (byte - 127).
FP4_BLOCK = 32  # The numbers that share a scale.
# What multimodal classes put before the names of their text model, in transformers 4 and 5.
WRAPPED = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)  # The value of each 4 bits.


class Tensor(NamedTuple):
    """A tensor in a safetensors file, read on demand."""

    file: Path
    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""

    def read(self, index: tuple[Any, ...]) -> np.ndarray:
        """Reads a part. `index` has a number or a slice for each leading dimension, and may have one sorted array."""
        if self.dtype in BYTE_FLOATS:
            return self.mapped(BYTE_FLOATS[self.dtype])[index]
        spans = [_span(part) for part in index]
        with accessing(self.file), safe_open(self.file, "numpy") as file:
            part = file.get_slice(self.name)[tuple(whole for whole, _ in spans)]
        return part[tuple(within for _, within in spans if within is not None)]

    def mapped(self, dtype: Any) -> np.ndarray:
        """Memory-maps the tensor's bytes as numbers of this type."""
        with accessing(self.file):
            start, offsets = _header(self.file, self.file.stat().st_mtime_ns)
            return np.memmap(self.file, dtype, "r", start + offsets[self.name]["data_offsets"][0], self.shape)


def _span(index: Any) -> tuple[Any, Any]:
    """Returns the contiguous range that covers `index`, as safetensors reads only those, and the index into it."""
    if isinstance(index, np.ndarray):
        return slice(int(index[0]), int(index[-1]) + 1), index - index[0]
    if isinstance(index, slice):
        return slice(index.start, index.stop), slice(None, None, index.step)
    return index, None


class BlockFp8(NamedTuple):
    """A tensor of 8-bit floats, with a scale for each block of its last two dimensions."""

    values: Tensor
    scales: Tensor
    block: tuple[int, int]
    dtype: str = "F32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self, index: tuple[Any, ...]) -> np.ndarray:
        index += (slice(None),) * (len(self.shape) - len(index))
        *outer, rows, columns = index
        blocks = (
            np.arange(size)[part] // block_size
            for size, part, block_size in zip(self.shape[-2:], (rows, columns), self.block, strict=True)
        )
        scales = _read_scales(self.scales, (*outer, slice(None), slice(None)))
        return self.values.read(index).astype(np.float32) * scales[np.ix_(*blocks)]


class PackedFp4(NamedTuple):
    """A matrix of 4-bit floats as DeepSeek stores it: two in a byte, and a scale for each FP4_BLOCK of a row."""

    values: Tensor
    scales: Tensor
    dtype: str = "F32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[0], 2 * self.values.shape[1]

    def read(self, index: tuple[Any, ...]) -> np.ndarray:
        rows, *columns = index
        pairs, scales = self.values.mapped(np.uint8)[rows], _read_scales(self.scales, (rows,))
        values = _unpacked(pairs).reshape(*scales.shape, FP4_BLOCK)
        return (values * scales[..., None]).reshape(len(pairs), -1)[(slice(None), *columns)]


def _unpacked(pairs: np.ndarray) -> np.ndarray:
    """Returns the two 4-bit floats of each byte along a new last axis, the low bits first."""
    return FP4[np.stack([pairs & 15, pairs >> 4], -1)]


def _read_scales(scales: Tensor, index: tuple[Any, ...]) -> np.ndarray:
    stored = scales._replace(dtype="F8_E8M0") if scales.dtype in EXPONENT_TYPES else scales
    return stored.read(index).astype(np.float32)


@lru_cache(maxsize=8)
def _header(path: Path, version: int) -> tuple[int, dict[str, Any]]:
    """Returns the offset at which a file's data starts, and its table of tensors. `version` only keys the cache."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return 8 + size, json.loads(file.read(size))


class Mxfp4(NamedTuple):
    """An MXFP4 tensor [expert, in, out], stored as [expert, out, block, 16].

    A byte holds two numbers, and each block has a power of two as its scale.
    """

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
        values = _unpacked(blocks).reshape(*scales.shape, -1)
        return np.ldexp(values, scales[..., None].astype(np.int32) - 127).reshape(len(blocks), -1).T[inputs]


class Rows(NamedTuple):
    """A range of rows of the tensor that `parts` make when they are concatenated along their first dimension."""

    parts: Sequence[Any]
    start: int
    stop: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stop - self.start, *self.parts[0].shape[1:]

    @property
    def dtype(self) -> str:
        return self.parts[0].dtype

    def read(self, index: tuple[Any, ...]) -> np.ndarray:
        """Reads all of the parts, which must be small."""
        return np.concatenate([part.read((slice(None),)) for part in self.parts])[self.start : self.stop][index]


AnyTensor = Tensor | Mxfp4 | BlockFp8 | PackedFp4 | Rows


def stored_tensors(source: str) -> dict[str, AnyTensor]:
    """Returns the tensors of a folder or hub model by name, with quantized ones joined to their scales."""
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
        in_bytes = scales and blocks.dtype == scales.dtype == "U8"
        if not (in_bytes and len(blocks.shape) == 4 and blocks.shape[:3] == scales.shape):
            raise InputError(f"{name}_blocks of {source} is not MXFP4 with its {name}_scales. Fetch the model again.")
        found[name] = Mxfp4(blocks, scales)
    if scaled := {
        name: own for name in found if found[name].dtype in ("F8_E4M3", "I8") if (own := _scale(found, name))
    }:
        fields = huggingface.text_model(huggingface.fields_of(source)).get("quantization_config") or {}
        block = fields.get("weight_block_size") or [128, 128]
        for name, own in scaled.items():
            pair = source, found[name], found.pop(own)
            found[name] = _packed_fp4(*pair) if found[name].dtype == "I8" else _block_fp8(*pair, block)
    return found


def _scale(found: dict[str, Any], name: str) -> str | None:
    """Returns the name of a quantized tensor's scales, which DeepSeek V4 gives another form than the other models."""
    return next((each for each in (f"{name}_scale_inv", f"{name.removesuffix('weight')}scale") if each in found), None)


def _packed_fp4(source: str, values: Tensor, scales: Tensor) -> PackedFp4:
    wanted = (values.shape[0], 2 * values.shape[1] / FP4_BLOCK) if len(values.shape) == 2 else None
    if scales.shape != wanted or scales.dtype not in (*FLOAT_TYPES, *EXPONENT_TYPES):
        raise InputError(
            f"{scales.name} of {source} is {scales.dtype} {scales.shape}, which is not a scale for each {FP4_BLOCK} "
            f"4-bit floats in the bytes {values.shape}. Use the unquantized model."
        )
    return PackedFp4(values, scales)


def _block_fp8(source: str, values: Tensor, scales: Tensor, block: Any) -> BlockFp8:
    wanted = None
    if isinstance(block, list) and len(block) == 2 and all(isinstance(size, int) and size > 0 for size in block):
        counts = (-(-size // block_size) for size, block_size in zip(values.shape[-2:], block, strict=False))
        wanted = (*values.shape[:-2], *counts)
    if len(values.shape) < 2 or scales.shape != wanted or scales.dtype not in (*FLOAT_TYPES, *EXPONENT_TYPES):
        raise InputError(
            f"{scales.name} of {source} is {scales.dtype} {scales.shape}, which is not a float for each block of "
            f"weight_block_size={brief(block)} in {values.shape}. Correct config.json, or use the unquantized model."
        )
    return BlockFp8(values, scales, tuple(block))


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
