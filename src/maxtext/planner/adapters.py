"""Counts what a device holds of LoRA's adapters."""

import itertools

from maxtext.specs import lora
from maxtext.specs.layout import Layout
from maxtext.specs.model import ModelSpec
from maxtext.specs.sharding import weight_axes


def adapters_per_device(model: ModelSpec, layout: Layout, over_data: bool = False) -> float:
    """Returns a device's trained parameters of adapters.

    A factor has only one of its matrix's dimensions, so it is whole along the axes that split only the other.
    """
    within_stage = {axis: size for axis, size in layout.replica.sizes.items() if axis != "stage"}
    total = 0.0
    for name, (entry, layers) in lora.adapter_weights(model).items():
        if entry.trained:
            by_dimension = weight_axes(name, entry.shape, tuple(entry.sizes), within_stage, over_data)
            total += layers * entry.size / layout.size("stage", *itertools.chain(*by_dimension))
    return total


def adapts_experts(model: ModelSpec) -> bool:
    return any("expert" in table[lora.A].sizes for table in lora.adapters(model).values())
