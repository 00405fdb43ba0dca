"""Merges a checkpoint's LoRA adapters into its matrices, on the devices."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from maxtext.checkpoint.arrays import Arrays
from maxtext.specs.lora import ARRAYS, SCALE, A, B


def shapes_to_merge(arrays: Arrays, prefix: str, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the shapes of the stored adapters that `wanted` has no place for, each sharded like its matrix."""
    shapes = {}
    for name, matrix in wanted.items():
        if f"{prefix}{name}.{A}" not in arrays.names or f"{name}.{A}" in wanted:
            continue
        placed = isinstance(matrix.sharding, NamedSharding)
        *outer, rows, columns = (*(matrix.sharding.spec if placed else ()), *[None] * matrix.ndim)[: matrix.ndim]
        for array, axes in {A: (*outer, rows), B: (*outer, None, columns), SCALE: ()}.items():
            sharding = NamedSharding(matrix.sharding.mesh, PartitionSpec(*axes)) if placed else matrix.sharding
            stored = arrays.open(f"{prefix}{name}.{array}")
            shapes[f"{name}.{array}"] = jax.ShapeDtypeStruct(stored.shape, jnp.float32, sharding=sharding)
    return shapes


def merged(weights: dict[str, jax.Array], wanted: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Returns the `wanted` weights, with the other adapters of `weights` merged in. Their matrices are consumed."""
    for name, shape in wanted.items():
        if f"{name}.{A}" in weights and f"{name}.{A}" not in wanted:
            adapter = (weights.pop(f"{name}.{array}") for array in ARRAYS)
            # Merging a layer at a time bounds the float32 product. A pipeline's stages each have only some layers.
            by_layer = name.startswith("layers.") and not any(getattr(shape.sharding, "spec", ())[:1])
            merge = jax.jit(_merged_by_layer if by_layer else _merged, out_shardings=shape.sharding, donate_argnums=0)
            weights[name] = merge(weights[name], *adapter)
    return weights


def _merged(matrix: jax.Array, a: jax.Array, b: jax.Array, scale: jax.Array) -> jax.Array:
    return (matrix + jnp.matmul(a, scaled(b, scale), precision="highest")).astype(matrix.dtype)


def _merged_by_layer(stack: jax.Array, *adapter: jax.Array) -> jax.Array:
    def merge(layer: int, stack: jax.Array) -> jax.Array:
        return stack.at[layer].set(_merged(stack[layer], *(each[layer] for each in adapter)))

    return jax.lax.fori_loop(0, len(stack), merge, stack)


def scaled(b: Any, scale: Any) -> Any:
    """Returns an adapter's B times its scale, which is [1] or [layer, 1]."""
    return b * scale.reshape(-1, *[1] * (b.ndim - 1))
