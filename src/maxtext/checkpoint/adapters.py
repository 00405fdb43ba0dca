"""Merges a checkpoint's LoRA adapters into its matrices: on the devices, or on the host a block at a time."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from maxtext.checkpoint import checksums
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
    return (matrix + jnp.matmul(a, b * _over(scale, b), precision="highest")).astype(matrix.dtype)


def _merged_by_layer(stack: jax.Array, *adapter: jax.Array) -> jax.Array:
    def merge(layer: int, stack: jax.Array) -> jax.Array:
        return stack.at[layer].set(_merged(stack[layer], *(each[layer] for each in adapter)))

    return jax.lax.fori_loop(0, len(stack), merge, stack)


def _over(scale: Any, factor: Any) -> Any:
    """Reshapes a scale, which is [1] or [layer, 1], so that it multiplies an adapter's A or B."""
    return scale.reshape(-1, *[1] * (factor.ndim - 1))


class Adapter:
    """The adapter of one stored matrix, if it has one. It is read whole and verified."""

    def __init__(self, arrays: Arrays, matrix: str) -> None:
        """`matrix` is the name of a stored array."""
        self.factors: tuple[np.ndarray, np.ndarray] | None = None  # A, and B times the scale.
        if f"{matrix}.{A}" in arrays.names:
            a, b, scale = (_verified(arrays, f"{matrix}.{array}") for array in ARRAYS)
            self.factors = a, b * _over(scale, b)

    def merged(self, block: np.ndarray, index: tuple[slice, ...]) -> np.ndarray:
        """Returns the block at `index` of the matrix with the adapter's part of it added, in float32."""
        if not self.factors:
            return block
        (a, b), (*outer, rows, columns) = self.factors, index
        total = a[(*outer, rows)] @ b[(*outer, slice(None), columns)]
        total += block
        return total


def _verified(arrays: Arrays, name: str) -> np.ndarray:
    (whole,) = arrays.read(arrays.open(name))
    arrays.verify(name, checksums.of_block(whole, [0] * whole.ndim, whole.shape) % checksums.MODULUS)
    return whole
