"""Which matrices have LoRA adapters (arXiv 2106.09685), and the adapters' shapes. No JAX is imported.

An adapted matrix W [in, out] acts as W + scale * A @ B. Its adapter's arrays are named after it, as NAME.lora_a. The
scale is one of them, so that a checkpoint can be merged without its model.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from maxtext.errors import InputError
from maxtext.layers.attention.spec import Attention
from maxtext.layers.stacks import all_weights, stacks
from maxtext.layers.table import LORA_RANK, Entry, Init, Projection, Weight
from maxtext.specs.model import ModelSpec
from maxtext.specs.names import matching

A, B, SCALE = "lora_a", "lora_b", "lora_scale"
ARRAYS = A, B, SCALE
WITHOUT_ADAPTERS: dict[str, Any] = {"lora_rank": 0, "lora_alpha": None, "lora_module_path": ()}  # Config keys.


def is_adapter(name: str) -> bool:
    """Returns whether this is the name of one of an adapter's arrays."""
    return name.rpartition(".")[2] in ARRAYS


def is_factor(name: str) -> bool:
    """Returns whether this is the name of an adapter's A or B, which are trained."""
    return name.rpartition(".")[2] in (A, B)


def matrix_of(name: str) -> str:
    """Returns the name of the matrix to which an adapter's array belongs. Any other name stays as it is."""
    return name.rpartition(".")[0] if is_adapter(name) else name


@lru_cache(maxsize=64)
def adapters(model: ModelSpec) -> Mapping[str, Mapping[str, Weight]]:
    """Returns the table of each adapter, by the full name of its matrix. It is empty without LoRA."""
    if not (lora := model.lora):
        return {}
    matrices = {name: entry for name, (entry, _) in all_weights(model).items() if _takes_adapter(entry)}
    chosen = set() if lora.patterns else set(matrices)
    for pattern in lora.patterns:
        if not (found := matching(model, "lora_module_path", [pattern]) & matrices.keys()):
            raise InputError(
                f"lora_module_path: {pattern!r} matches no projection and no expert. Other weights take no adapter."
            )
        chosen |= found
    # Queries that carry the attention's scale have it in their adapter too, so fold_query_scale changes no loss.
    queries = {
        f"layers.{stack}.{weight}"
        for stack, part in stacks(model).items()
        if isinstance(part, Attention)
        for weight in part.query_weights()
    }
    return {
        name: _table(entry, lora.rank, lora.scale * (model.folded_query_scale if name in queries else 1))
        for name, entry in matrices.items()
        if name in chosen
    }


def adapter_weights(model: ModelSpec) -> dict[str, tuple[Weight, int]]:
    """Returns each array of each adapter by its full name, with the number of layers that have it."""
    weights = all_weights(model) if model.lora else {}
    return {
        f"{name}.{array}": (entry, weights[name][1])
        for name, table in adapters(model).items()
        for array, entry in table.items()
    }


def frozen(model: ModelSpec) -> frozenset[str]:
    """Returns the weights that LoRA freezes, which are all but the adapters' A and B. It is empty without LoRA."""
    names = (*all_weights(model), *adapter_weights(model)) if model.lora else ()
    return frozenset(name for name in names if not is_factor(name))


def parameters(model: ModelSpec) -> int:
    """Counts the trained parameters of all adapters."""
    return sum(entry.size * layers for entry, layers in adapter_weights(model).values() if entry.trained)


def same_adapters(one: ModelSpec, other: ModelSpec) -> bool:
    """Returns whether two models have adapters of one rank and alpha on the same matrices, or both have none."""
    if not one.lora or not other.lora:
        return not one.lora and not other.lora
    alike = (one.lora.rank, one.lora.alpha) == (other.lora.rank, other.lora.alpha)
    return alike and adapters(one).keys() == adapters(other).keys()


def _takes_adapter(entry: Entry) -> bool:
    """Returns whether a weight is a projection, or has a matrix for each expert."""
    of_experts = entry.multiplies and len(entry.shape) == 3 and next(iter(entry.sizes)) == "expert"
    return entry.size > 0 and entry.trained and (isinstance(entry, Projection) or of_experts)


def _table(matrix: Entry, rank: int, scale: float) -> dict[str, Weight]:
    """Returns an adapter's arrays. They are float32 and start as PEFT's do, with B at zero."""
    *experts, inputs, outputs = matrix.sizes.items()
    sizes_of_a, sizes_of_b = dict([*experts, inputs, (LORA_RANK, rank)]), dict([*experts, (LORA_RANK, rank), outputs])
    return {
        A: Weight(Init(uniform_within=inputs[1] ** -0.5), "float32", multiplies=True, trained=True, **sizes_of_a),
        B: Weight(Init(), "float32", multiplies=True, trained=True, **sizes_of_b),
        SCALE: Weight(Init(mean=scale), "float32", trained=False, one=1),
    }
