"""Computes a checksum of an array that does not depend on how the array is sharded.

Each element's bits are mixed with its position, and the results are added modulo 2**32. So devices, or blocks on the
host, each add up their own part, in any order. The mixing is one to one: a change to one element always shows.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

MODULUS = 2**32
AT_ONCE = 2**18  # The most elements that the host mixes at a time.


def on_devices(array: jax.Array) -> list[int]:
    """Returns the checksum that each local device finds, the first replica's first. Every host must call it."""
    return _local_copies(_of_array(array))


def of_rows(rows: jax.Array, first: int, total: int) -> list[int]:
    """Returns, as `on_devices` does, what the rows from `first` on add to the checksum of an array of `total` rows.

    Any of `rows` beyond the end of that array add nothing.
    """
    return _local_copies(_of_rows(rows, first, total))


def of_shards(array: jax.Array) -> np.ndarray:
    """Returns what each device's shard contributes to the checksum, in the mesh's shape. Every host must call it."""
    sharding: Any = array.sharding
    return np.asarray(_of_shards(array, sharding.mesh, sharding.spec)).reshape(sharding.mesh.axis_sizes)


def of_block(block: np.ndarray, starts: Sequence[int], shape: Sequence[int]) -> int:
    """Returns the contribution of the block that begins at `starts` to the checksum of an array of `shape`."""
    if block.size <= AT_ONCE:
        with np.errstate(over="ignore"):
            return int(_mixed_sum(np, block, [start % MODULUS for start in starts], shape))
    axis = next(axis for axis, size in enumerate(block.shape) if size > 1)
    first, second = np.array_split(block, 2, axis)
    later = list(starts)
    later[axis] += first.shape[axis]
    return (of_block(first, starts, shape) + of_block(second, later, shape)) % MODULUS


@jax.jit
def _of_array(array: jax.Array) -> jax.Array:
    array = jax.device_put(array, jax.memory.Space.Device)  # The optimizer's may be offloaded.
    return _mixed_sum(jnp, array, [0] * array.ndim, array.shape)


@partial(jax.jit, static_argnums=(1, 2))
def _of_shards(array: jax.Array, mesh: Mesh, spec: PartitionSpec) -> jax.Array:
    """Has each device sum the copy in its own memory, and gathers the sums in the order of the mesh."""

    def on_device(shard: jax.Array) -> jax.Array:
        split_over = [*spec, *[None] * shard.ndim]
        starts = [jax.lax.axis_index(x) * size if x else 0 for x, size in zip(split_over, shard.shape, strict=False)]
        return _mixed_sum(jnp, shard, starts, array.shape)[None]

    each = jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=PartitionSpec(mesh.axis_names), check_vma=False)
    sums = each(jax.device_put(array, jax.memory.Space.Device))
    return jax.lax.with_sharding_constraint(sums, NamedSharding(mesh, PartitionSpec()))


@jax.jit
def _of_rows(rows: jax.Array, first: jax.Array, total: jax.Array) -> jax.Array:
    def of_row(row: jax.Array, number: jax.Array) -> jax.Array:
        return _mixed_sum(jnp, row[None], [number, *[0] * row.ndim], rows.shape)

    numbers = first + jnp.arange(len(rows))
    sums = jax.vmap(of_row)(jax.device_put(rows, jax.memory.Space.Device), numbers)
    return sums.sum(dtype=np.uint32, where=numbers < total)


def _local_copies(checksum: jax.Array) -> list[int]:
    copies = sorted(checksum.addressable_shards, key=lambda shard: shard.replica_id)
    return [int(np.asarray(shard.data)) for shard in copies]


def _mixed_sum(xp: Any, block: Any, starts: Sequence[Any], shape: Sequence[int]) -> Any:
    """Sums a block's mixed bits with `xp`, which is numpy or jax.numpy.

    The constants are the golden ratio and those of MurmurHash3's finalizer.
    """
    mixed = block.view(f"uint{8 * block.dtype.itemsize}").astype(np.uint32)
    for axis, (start, size) in enumerate(zip(starts, block.shape, strict=True)):
        stride = np.uint32(0x9E3779B9 * math.prod(shape[axis + 1 :]) % MODULUS)
        positions = (xp.arange(size, dtype=np.uint32) + xp.uint32(start)) * stride
        mixed = mixed + positions.reshape(-1, *[1] * (block.ndim - axis - 1))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        mixed = (mixed ^ (mixed >> np.uint32(shift))) * np.uint32(factor)
    return mixed.sum(dtype=np.uint32)
