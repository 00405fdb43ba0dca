"""Sends an array from its first replica to the others, so that a store is asked for each byte only once."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from maxtext.specs.sharding import Axes


def replica_axes(sharding: Any) -> Axes:
    """Returns the mesh axes along which other hosts hold replicas of an array."""
    if sharding.is_fully_addressable or not isinstance(sharding, NamedSharding):
        return ()
    used = jax.tree.leaves(tuple(sharding.spec))
    hosts = np.vectorize(lambda device: device.process_index)(sharding.mesh.devices)
    free = ((dim, axis) for dim, axis in enumerate(sharding.mesh.axis_names) if axis not in used)
    return tuple(axis for dim, axis in free if np.ptp(hosts, dim).any())


def first_replicas(sharding: NamedSharding, over: Axes, shape: tuple[int, ...]) -> dict[str, Any]:
    """Returns the indices of the shards that this host must read, keyed by their repr."""
    indices = (
        _stacked(sharding, over).addressable_devices_indices_map((_replica_count(sharding, over), *shape)).values()
    )
    return {repr(index[1:]): index[1:] for index in indices if index and not index[0].start}


def received(
    sharding: NamedSharding, over: Axes, shape: tuple[int, ...], dtype: np.dtype, parts: Mapping[str, np.ndarray]
) -> jax.Array:
    """Returns the array that the first replicas' `parts` make, on all replicas. Every host must call it.

    The other replicas add zeros to the first one's bits, which is exact for any dtype.
    """
    bits = np.dtype(f"uint{8 * dtype.itemsize}")

    def part(index: Any) -> np.ndarray:
        if index[0].start:
            return np.zeros((1, *sharding.shard_shape(shape)), bits)
        return parts[repr(index[1:])].view(bits)[None]

    stack = jax.make_array_from_callback((_replica_count(sharding, over), *shape), _stacked(sharding, over), part, bits)
    return jax.block_until_ready(_sum_of_replicas(sharding, dtype)(stack))


@cache
def _sum_of_replicas(sharding: NamedSharding, dtype: np.dtype) -> Any:
    return jax.jit(lambda stack: stack.sum(0, dtype="uint32").astype(stack.dtype).view(dtype), out_shardings=sharding)


def _replica_count(sharding: NamedSharding, over: Axes) -> int:
    return math.prod(sharding.mesh.shape[axis] for axis in over)


def _stacked(sharding: NamedSharding, over: Axes) -> NamedSharding:
    return NamedSharding(sharding.mesh, PartitionSpec(over, *sharding.spec))
