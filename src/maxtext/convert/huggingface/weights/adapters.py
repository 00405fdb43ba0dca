"""Writes a checkpoint's LoRA adapters as the PEFT library reads them.

PEFT adapts the tensors that transformers holds in memory. Where one of those joins several of our matrices, their
adapters become one, whose rank is the sum of theirs and whose B is block-diagonal.
"""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save as serialized

from maxtext.checkpoint import manifest
from maxtext.checkpoint.arrays import Arrays
from maxtext.checkpoint.restoring import weights_prefix
from maxtext.checkpoint.weight_reader import adapter_factors
from maxtext.configs.huggingface import PEFT_CONFIG
from maxtext.convert.huggingface.config_json import Description
from maxtext.convert.huggingface.families.catalogue import FAMILIES
from maxtext.convert.huggingface.families.mapping import Family
from maxtext.convert.huggingface.weights.placement import AxisShare, TensorLocation, experts_tensor
from maxtext.convert.huggingface.weights.save import exported_locations
from maxtext.errors import InputError, note
from maxtext.specs import lora
from maxtext.specs.conversion import conversions
from maxtext.specs.model import ModelSpec

WEIGHTS = "adapter_model.safetensors"


class Factors(NamedTuple):
    """An adapter as A [expert, in, rank] and B [expert, rank, out]. A projection counts as one expert."""

    a: np.ndarray
    b: np.ndarray


def write(path: Path, ours: ModelSpec, theirs: Description, folder: Path, dtype: str, base: str | None) -> int:
    """Writes the adapters of the step folder `path`, and returns their bytes. `base` names their model."""
    assert ours.lora
    family, (projections, experts) = FAMILIES[theirs.fields["model_type"]], _collected(path, ours, theirs)
    if not projections and not experts:
        raise InputError(f"{path} has adapters only in layers that transformers lacks. Use --adapters merge --plain.")
    tensors = {}
    for target, (a, b) in (projections | experts).items():
        module = target
        if target in experts:  # PEFT wraps their module once for each tensor, with the down projection outermost.
            module, _, tensor = target.rpartition(".")
            module += ".base_layer" if tensor != "down_proj" and f"{module}.down_proj" in experts else ""
            if family.fused == "columns":  # PEFT takes this class's [in, out] to be [out, in].
                a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
        tensors[f"base_model.model.{module}.lora_A.weight"] = a.swapaxes(1, 2).reshape(-1, a.shape[1])
        tensors[f"base_model.model.{module}.lora_B.weight"] = b.T.reshape(b.shape[2], -1)
    with np.errstate(over="ignore"):
        tensors = {name: np.ascontiguousarray(tensor, dtype) for name, tensor in tensors.items()}
    if dtype == "float16" and any(np.isinf(tensor).any() for tensor in tensors.values()):
        raise InputError("The adapters have values beyond the range of float16. Use --dtype bfloat16 or float32.")
    (folder / WEIGHTS).write_bytes(serialized(tensors, {"format": "pt"}))

    ranks = {name: a.shape[2] for name, (a, _) in (projections | experts).items() if a.shape[2] != ours.lora.rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": ours.lora.rank,
        "lora_alpha": ours.lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(projections),
        "target_parameters": sorted(experts) or None,
        "rank_pattern": ranks,
        "alpha_pattern": {name: rank * ours.lora.scale for name, rank in ranks.items()},
    }
    (folder / PEFT_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    return sum(tensor.nbytes for tensor in tensors.values())


def _collected(path: Path, ours: ModelSpec, theirs: Description) -> tuple[dict[str, Factors], dict[str, Factors]]:
    """Returns the adapters of the class's linear modules, and those of its tensors of experts, by their names."""
    assert ours.lora
    arrays, family = Arrays(path, manifest.checksums(path)), FAMILIES[theirs.fields["model_type"]]
    changes, grids = conversions(ours, replace(theirs.spec, mtp_depth=ours.mtp_depth)), exported_locations(ours, theirs)
    projections, experts = defaultdict(list), defaultdict(list)
    for name, table in lora.adapters(ours).items():
        factors = adapter_factors(arrays, weights_prefix(arrays) + name)
        if factors is None:
            raise InputError(f"{path} lacks the adapter of {name}, so it is damaged. Use another step.")
        a, b = factors[0], factors[1] * (changes[name].times / ours.lora.scale)
        if not name.startswith("layers."):
            projections[_module(grids[name].item(), family)].append(_placed(a[None], b[None], grids[name].item().share))
            continue
        for index, layer in enumerate(ours.owners[name.split(".")[1]]):
            if layer >= len(ours.layers):
                continue
            location = grids[name][index, ...].flat[0]
            if "expert" not in table[lora.A].sizes:
                projections[_module(location, family)].append(_placed(a[index][None], b[index][None], location.share))
                continue
            role = name.rpartition(".")[2].removesuffix("_kernel")
            tensor, share = experts_tensor(role, family.fused, b.shape[-1], len(ours.activations) == 2)
            module = _module(location, family).partition(".experts.")[0]
            experts[f"{module}.experts.{tensor}"].append(_placed(a[index], b[index], share))
    if ours.mtp_depth:
        note("transformers has no layers for multi-token prediction, so their adapters are left out")
    return _joined(projections), _joined(experts)


def _module(location: TensorLocation, family: Family) -> str:
    """Returns the name that transformers has in memory for the module of a tensor in the files."""
    name = location.tensor
    for saved, held in family.module_names.items():
        name = name.replace(saved, held)
    return name.removesuffix(".weight")


def _placed(a: np.ndarray, b: np.ndarray, share: AxisShare | None) -> Factors:
    """Widens B with zeros to all outputs of the tensor in which its matrix has this share."""
    if not share:
        return Factors(a, b)
    wide = np.zeros((*b.shape[:2], b.shape[2] // share.run * share.period), b.dtype)
    wide[..., share.theirs(slice(0, b.shape[2]))] = b
    return Factors(a, wide)


def _joined(parts: dict[str, list[Factors]]) -> dict[str, Factors]:
    """Makes one adapter of those in each tensor, by concatenating them along the rank."""
    return {
        name: Factors(np.concatenate([each.a for each in own], 2), np.concatenate([each.b for each in own], 1))
        for name, own in parts.items()
    }
