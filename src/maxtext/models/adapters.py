"""A matrix with a LoRA adapter, which stands in a module where the matrix alone would."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxtext.kernels.projection import ProjectionWeight, project_all
from maxtext.kernels.target import Target
from maxtext.layers.table import Weight
from maxtext.models.weights import declare, stacked
from maxtext.specs import lora
from maxtext.specs.kernels import Quantization
from maxtext.specs.model import ModelSpec


class Adapted(nnx.Module):
    """Reads like the `nnx.Param` of the merged matrix, so a part needs no code for adapters.

    A projection does not merge. It adds `product` to its output, and so computes no gradient as large as the matrix.
    """

    def __init__(self, spec: ModelSpec, matrix: nnx.Param[Any], table: Mapping[str, Weight]) -> None:
        def declared(entry: Weight) -> Any:
            one: Any = declare(spec, entry.init, entry.dtype, **entry.sizes)
            return stacked(one, matrix.shape[0]) if len(matrix.shape) > len(matrix.logical_axes) else one

        self.lora_base = matrix  # `weights.declared` leaves this word out, so the matrix keeps its name.
        self.lora_a, self.lora_b, self.lora_scale = (declared(table[name]) for name in lora.ARRAYS)

    @property
    def logical_axes(self) -> tuple[str, ...]:
        return self.lora_base.logical_axes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lora_base.shape

    @property
    def frozen(self) -> Array:
        """The matrix without its adapter."""
        return jax.lax.stop_gradient(self.lora_base[...])

    def __getitem__(self, index: Any) -> Array:
        return (self.frozen + self.lora_a[...] @ self._scaled_b).astype(self.frozen.dtype)[index]

    def product(self, x: Array, role: str, target: Target) -> Array:
        """Returns scale * x @ A @ B, sharded as the projection's own output is. It is never quantized."""
        target = replace(target, tuning=replace(target.tuning, quantization=Quantization(), overlap=""))
        for factor, weight in ((self.lora_a[...], self.lora_a), (self._scaled_b, self.lora_b)):
            (x,) = project_all(x, [ProjectionWeight(factor, weight.logical_axes, role)], target)
        return x

    @property
    def _scaled_b(self) -> Array:
        return self.lora_b[...] * jnp.squeeze(jax.lax.stop_gradient(self.lora_scale[...]))


def add_adapters(model: nnx.Module, spec: ModelSpec) -> None:
    """Replaces each matrix of the model that LoRA adapts by an `Adapted`."""
    for name, table in lora.adapters(spec).items():
        *path, attribute = name.split(".")
        module: Any = model
        for step in path:
            module = module[step] if isinstance(module, nnx.Dict) else getattr(module, step)
        setattr(module, attribute, Adapted(spec, getattr(module, attribute), table))
