"""Counts what a device holds of LoRA's adapters."""

from maxtext.layers.table import LORA_RANK, TENSOR_PARALLEL
from maxtext.specs import lora
from maxtext.specs.layout import TENSOR, Layout
from maxtext.specs.model import ModelSpec


def adapters_per_device(model: ModelSpec, layout: Layout, over_data: bool = False) -> float:
    """Returns a device's trained parameters of adapters, which are sharded in the way of parallel/rules.py.

    A factor has only one of its matrix's dimensions, so it is whole along the axes that split only the other.
    """
    total = 0.0
    for entry, layers in lora.adapter_weights(model).values():
        if not entry.trained:
            continue
        routed = "expert" in entry.sizes
        name, size = next(each for each in entry.sizes.items() if each[0] not in ("expert", LORA_RANK))
        fsdp = "fsdp", "context", *(() if routed else ("expert",)), *(("data",) if over_data else ())
        groups = [TENSOR] * (name in TENSOR_PARALLEL) + [fsdp, ("fsdp_transpose",)]
        ways = 1
        for axes in groups if name in ("embed", *TENSOR_PARALLEL) else ():
            if size % (ways * layout.size(*axes)) == 0:
                ways *= layout.size(*axes)
        total += layers * entry.size / ways / layout.size("stage", *(("expert",) if routed else ()))
    return total


def adapts_experts(model: ModelSpec) -> bool:
    return any("expert" in table[lora.A].sizes for table in lora.adapters(model).values())
