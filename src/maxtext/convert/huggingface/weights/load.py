"""Reads Hugging Face safetensors. Each device's part of a weight comes straight from the files."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import jax
import numpy as np

from maxtext.configs import huggingface
from maxtext.convert.huggingface.families.catalogue import FAMILIES
from maxtext.convert.huggingface.families.mapping import listed_as
from maxtext.convert.huggingface.families.tensors import MTP_COPIES, mtp_tensor_name, own_name
from maxtext.convert.huggingface.weights.placement import FUSED, TensorLocation, locations_of, plain_location
from maxtext.convert.huggingface.weights.reader import FLOAT_TYPES, INTEGER_TYPES, AnyTensor, Rows, stored_tensors
from maxtext.convert.huggingface.weights.row_parts import join_parts
from maxtext.errors import InputError, brief, note
from maxtext.specs.conversion import Affine, conversions
from maxtext.specs.model import ModelSpec
from maxtext.specs.names import EXPERT_IDS, weight_names

TABLES = ("embedding", "head")  # [vocab, emb]
ROWS_AT_ONCE = 4096
MAX_MTP_LAYERS = 99
Stored = dict[str, AnyTensor]
Reader = Callable[[Any], np.ndarray]  # From a slice for each of a weight's dimensions to that part of it.


def load(source: str, theirs: ModelSpec, ours: ModelSpec, shapes: dict[str, Any]) -> dict[str, jax.Array]:
    """Returns the weights at `source` in our parametrisation, with the dtypes and shardings of `shapes`."""
    return _on_devices(readers(source, theirs, ours, shapes), shapes)


def readers(source: str, theirs: ModelSpec, ours: ModelSpec, shapes: dict[str, Any]) -> dict[str, Reader]:
    """Checks the files at `source` against the model, and returns a function that reads any part of each weight."""
    stored, whole = stored_tensors(source), huggingface.fields_of(source)
    fields = huggingface.text_model(whole)
    family = FAMILIES[fields["model_type"]]
    for pattern, own in family.published_names.items():
        stored = _renamed(stored, partial(re.sub, pattern, own))
    for held, own in family.in_memory_names.items():
        stored = _renamed(stored, methodcaller("replace", held, own))
    grids = {
        name: _stored_locations(stored, name, names.huggingface or name, ours, fields["model_type"])
        for name, names in weight_names(ours).items()
    }
    _split_convolutions(stored, grids, shapes)
    for name in (name for name in grids if listed_as(name) in family.row_parts):
        for location in grids[name].flat:
            join_parts(stored, location.tensor)
    _check_constants(source, stored, family.constants(ours))
    for pattern, purpose in family.left_out.items():
        _leave_out(stored, pattern, purpose)
    if theirs.tied and ours.tied and "lm_head.weight" in stored:
        _check_tied(source, stored.pop("lm_head.weight"), stored.get("model.embed_tokens.weight"))
    # Old files store RoPE's frequencies.
    stored = {name: tensor for name, tensor in stored.items() if not name.endswith("inv_freq")}
    if whole.get("text_config"):
        text = r"model\.(layers|embed_tokens|norm)\.|lm_head\.|mtp\."
        wanted = {location.tensor for grid in grids.values() for location in grid.flat}
        _leave_out(stored, f"(?!{text})", "of the vision tower and other inputs", wanted)
    first, saved = len(theirs.layers), _depth(stored, theirs, fields)
    for number, copy in itertools.product(range(first, first + ours.mtp_depth), MTP_COPIES.values()):
        stored.pop(f"model.layers.{number}.{copy}", None)
    declared = max(saved, min(fields.get("num_nextn_predict_layers") or 0, MAX_MTP_LAYERS))
    if declared > ours.mtp_depth:
        unused = "|".join(map(str, range(first + ours.mtp_depth, first + declared)))
        fix = f" (mtp_num_layers={saved} loads them)" if saved > ours.mtp_depth else ""
        _leave_out(stored, rf"model\.layers\.({unused})\.|mtp\.", f"for multi-token prediction{fix}")
    return _readers(source, stored, grids, theirs, ours, shapes)


def _renamed(stored: Stored, rename: Callable[[str], str]) -> Stored:
    """Renames the tensors. One whose new name is taken keeps its old one, so that neither is lost."""
    return {name if rename(name) in stored else rename(name): tensor for name, tensor in stored.items()}


def mtp_depth(source: str, theirs: ModelSpec) -> int:
    """Returns the number of layers for multi-token prediction that the files have."""
    return _depth(stored_tensors(source), theirs, huggingface.text_model(huggingface.fields_of(source)))


def _depth(stored: Stored, theirs: ModelSpec, fields: dict[str, Any]) -> int:
    name = partial(mtp_tensor_name, FAMILIES[fields["model_type"]].mtp, len(theirs.layers), tensor="eh_proj.weight")
    return next(depth for depth in itertools.count() if name(depth) not in stored)


def load_plain(source: str, theirs: ModelSpec, ours: ModelSpec, shapes: dict[str, Any]) -> dict[str, jax.Array]:
    """Returns the weights that `export --plain` wrote, with the dtypes and shardings of `shapes`."""
    grids = {name: plain_location(name) for name in shapes}
    return _on_devices(_readers(source, stored_tensors(source), grids, theirs, ours, shapes), shapes)


def _on_devices(by_name: dict[str, Reader], shapes: dict[str, Any]) -> dict[str, jax.Array]:
    return {name: jax.make_array_from_callback(x.shape, x.sharding, by_name[name]) for name, x in shapes.items()}


def _stored_locations(stored: Stored, name: str, template: str, model: ModelSpec, model_type: str) -> np.ndarray:
    """Returns a weight's locations in the class's own form, or in another that transformers reads and the files use."""
    family = FAMILIES[model_type]
    fused = family.fused
    forms = [(family.listed_tensor(name) or own_name(template, model_type), fused), (template, fused)]
    forms += [] if fused else [(own, FUSED[0]) for own, _ in forms]
    grids = [locations_of(name, own, model, family, how) for own, how in dict.fromkeys(forms)]

    def found(*forms: TensorLocation) -> TensorLocation:
        return next((location for location in forms if location.tensor in stored), forms[0])

    return np.vectorize(found, [object])(*grids)


def _split_convolutions(stored: Stored, grids: dict[str, np.ndarray], shapes: dict[str, Any]) -> None:
    """Replaces a joined convolution in `stored` by those of the queries, the keys and the values.

    transformers keeps the three as one, and saves it whole or in three equal chunks.
    """
    for stack in (name.removesuffix("query_conv") for name in grids if name.endswith(".query_conv")):
        weights = [f"{stack}{role}_conv" for role in ("query", "key", "value")]
        ends = [0, *itertools.accumulate(shapes[name].shape[grids[name].ndim] for name in weights)]
        for locations in zip(*(grids[name].flat for name in weights), strict=True):
            names = [location.tensor for location in locations]
            if locations[0].share:  # The publisher's form is one tensor too.
                continue
            whole = names[0].replace("q_conv1d", "conv1d")
            saved = names if all(name in stored for name in names) else [whole]
            parts = [stored[name] for name in saved if name in stored and stored[name].shape]
            alike = len({(part.shape[1:], part.dtype) for part in parts}) == 1
            if alike and len(parts) == len(saved) and sum(part.shape[0] for part in parts) == ends[-1]:
                del stored[saved[0]]
                for name, (start, stop) in zip(names, itertools.pairwise(ends), strict=True):
                    stored[name] = Rows(parts, start, stop)


def _readers(
    source: str,
    stored: Stored,
    grids: dict[str, np.ndarray],
    theirs: ModelSpec,
    ours: ModelSpec,
    shapes: dict[str, Any],
) -> dict[str, Reader]:
    """Checks the stored tensors against the model, and returns each weight's reader."""
    vocab, changes = min(theirs.vocab_size, ours.vocab_size), conversions(theirs, ours)
    dims = {
        name: (vocab, ours.emb_dim) if name in TABLES else shapes[name].shape[grid.ndim :]
        for name, grid in grids.items()
    }
    for name, grid in grids.items():
        for location in grid.flat:
            _check(source, stored, location.tensor, location.shape(dims[name]), name == EXPERT_IDS)
            if name == EXPERT_IDS and ours.moe:
                _check_expert_ids(source, location.tensor, stored[location.tensor], ours.moe.experts)
    if unused := sorted(stored.keys() - {location.tensor for grid in grids.values() for location in grid.flat}):
        raise InputError(f"{source} has tensors that this model lacks: {brief(', '.join(unused))}. Check model_name.")
    if vocab < ours.vocab_size:
        note(f"the vocabulary grows from {vocab} to {ours.vocab_size}. Each new row starts as the mean of the others")

    def reader(name: str, shape: Any) -> Reader:
        read: Any = partial(_read_shard, stored, grids[name], dims[name])
        if name in TABLES and vocab < ours.vocab_size:
            read = partial(_read_grown_table, stored[grids[name].item().tensor], ours.vocab_size)
        return partial(_converted, read, changes[name], shape.dtype)

    return {name: reader(name, shape) for name, shape in shapes.items()}


def _converted(read: Any, change: Affine, dtype: Any, index: Any) -> np.ndarray:
    return read(index, lambda part: change(part.astype(np.float32)).astype(dtype, copy=False))


def _read_shard(stored: Stored, grid: np.ndarray, dims: tuple[int, ...], index: Any, convert: Any) -> np.ndarray:
    def read(location: TensorLocation) -> np.ndarray:
        part = stored[location.tensor].read(location.index(index[grid.ndim :], dims))
        return convert(part.T if location.transposed else part)

    wanted = grid[(*index[: grid.ndim], ...)]
    parts = np.stack([read(location) for location in wanted.flat])
    return parts.reshape(*wanted.shape, *parts.shape[1:])


def _read_grown_table(table: AnyTensor, vocab: int, index: Any, convert: Any) -> np.ndarray:
    """Reads part of a table whose vocabulary grows.

    New rows are the mean row, so new tokens take little probability.
    """
    (start, stop, _), columns = index[0].indices(vocab), slice(*index[1].indices(table.shape[1]))
    end, mean = min(stop, table.shape[0]), _mean_row(table)[columns]
    old = [table.read((slice(start, end), columns))] if start < end else []
    return convert(np.concatenate([*old, np.tile(mean, (stop - max(start, end), 1))], dtype=np.float32))


def _row_blocks(table: Any) -> Iterator[np.ndarray]:
    for start in range(0, table.shape[0], ROWS_AT_ONCE):
        yield table.read((slice(start, min(start + ROWS_AT_ONCE, table.shape[0])),)).astype(np.float32)


def _mean_row(table: AnyTensor) -> np.ndarray:
    return np.sum([rows.sum(0, np.float64) for rows in _row_blocks(table)], 0) / table.shape[0]


def _check_tied(source: str, head: Any, embedding: Any) -> None:
    """Raises unless the stored head equals the embedding. Some files store a tied matrix twice."""
    alike = embedding and head.shape == embedding.shape
    if embedding and not (alike and all(map(np.array_equal, _row_blocks(head), _row_blocks(embedding)))):
        raise InputError(
            f"{source} has tie_word_embeddings=true, and an lm_head.weight that is not its embedding. Set "
            "tie_word_embeddings to false in its config.json, or remove that tensor."
        )


def _check_expert_ids(source: str, name: str, table: AnyTensor, experts: int) -> None:
    ids = table.read((slice(None),))
    if ids.min() < 0 or ids.max() >= experts:
        raise InputError(
            f"{name} of {source} has ids from {ids.min()} to {ids.max()}, and the experts are numbered 0 to "
            f"{experts - 1}. Fetch the model again."
        )


def _check_constants(source: str, stored: Stored, constants: Mapping[str, Sequence[int]]) -> None:
    """Takes out of `stored` the tensors that follow from the config, and raises if one has other values."""
    for name, wanted in constants.items():
        if (tensor := stored.pop(name, None)) is None:
            continue  # transformers too computes one that the files lack.
        if tensor.shape != (len(wanted),) or tensor.read((slice(None),)).tolist() != list(wanted):
            raise InputError(
                f"{name} of {source} is not {brief(list(wanted), 80)}, which follows from this job's settings. "
                f"Set model_name={source} without overriding it, and check that its config.json is the model's own."
            )


def _leave_out(stored: Stored, pattern: str, purpose: str, kept: Collection[str] = ()) -> None:
    if names := [name for name in stored if re.match(pattern, name) and name not in kept]:
        note(f"{len(names)} tensor(s) {purpose} are left out, such as {names[0]}")
    for name in names:
        del stored[name]


def _check(source: str, stored: Stored, name: str, shape: tuple[int, ...], integers: bool = False) -> None:
    kind, types = ("integers", INTEGER_TYPES) if integers else ("floats", FLOAT_TYPES)
    if name not in stored:
        raise InputError(f"{source} lacks the tensor {name}. Check model_name, and that the folder is complete.")
    if stored[name].shape != shape or stored[name].dtype not in types:
        raise InputError(
            f"{name} of {source} is {stored[name].dtype} {stored[name].shape}, where this model needs {kind} {shape}. "
            f"Set model_name={source}, without overriding its sizes."
        )
