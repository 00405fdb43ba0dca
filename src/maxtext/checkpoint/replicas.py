"""Finds silent corruption before a save, by comparing the checksums of the devices that hold the same shard.

An array's sharding says which those are. DiLoCo's inner states are sharded over its replicas, so they may differ.
"""

import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from maxtext.checkpoint import checksums
from maxtext.errors import Corrupted, warn
from maxtext.runtime import peers

MOST_NAMED = 4  # The devices or arrays that a message lists.


class Mismatch(NamedTuple):
    """A shard whose replicas differ."""

    array: str
    suspects: list[jax.Device]  # Those that differ from the majority, or all if there is none.
    agreeing: int  # The size of that majority, or 0.


class ReplicaCheck:
    """Computes the checksums that a checkpoint stores, and compares all replicas in the same pass."""

    def __init__(self, stops: bool) -> None:
        """Unless it `stops` the run, the first mismatch gives a warning."""
        self._stops, self._warned = stops, False

    def checksums(self, arrays: Mapping[str, jax.Array]) -> dict[str, int]:
        """Returns the checksum of each array's first replica, or raises `Corrupted` on every host. All must call it."""
        found, mismatches = dict[str, int](), list[Mismatch]()
        for name, array in arrays.items():
            sharding: Any = array.sharding
            if sharding.num_devices == 1:
                found[name] = checksums.on_devices(array)[0]
                continue
            sums = _by_shard(checksums.of_shards(array), sharding)
            found[name] = int(sums[:, 0].sum()) % checksums.MODULUS
            differing = (sums != sums[:, :1]).any(1)
            holders = _by_shard(sharding.mesh.devices, sharding)[differing]
            mismatches += map(partial(_vote, name), holders, sums[differing])
        if not self._warned and peers.gather(bool(mismatches) or None):
            self._report(_describe(mismatches, peers.host_names()))
        return found

    def _report(self, problem: str) -> None:
        if self._stops:
            raise Corrupted(
                f"Silent corruption: {problem}. Nothing of this state was saved",
                "Start the job again to resume from the last checkpoint, and replace a host that is named twice.",
            )
        warn(
            f"{problem}. The first replica is saved, as stop_on_replica_mismatch is off for this job. "
            "This is not reported again."
        )
        self._warned = True


def _by_shard(by_device: np.ndarray, sharding: Any) -> np.ndarray:
    """Rearranges an array in the mesh's shape as [shard, replica]. Replica 0 is the one that JAX calls so."""
    used = [sharding.mesh.axis_names.index(axis) for axis in jax.tree.leaves(tuple(sharding.spec))]
    shards = math.prod(by_device.shape[axis] for axis in used)
    return np.moveaxis(by_device, used, range(len(used))).reshape(shards, -1)


def _vote(name: str, devices: np.ndarray, sums: np.ndarray) -> Mismatch:
    """Finds the suspects among the `devices` that hold one shard."""
    ((commonest, count),) = Counter(sums.tolist()).most_common(1)
    if 2 * count <= len(sums):
        return Mismatch(name, list(devices), 0)
    return Mismatch(name, list(devices[sums != commonest]), count)


def _describe(mismatches: list[Mismatch], hosts: list[str]) -> str:
    """Names the devices and the array of the mismatch with the fewest suspects, and the other arrays."""
    if not mismatches:
        return "another host found that replicas differ"
    array, suspects, agreeing = min(mismatches, key=lambda mismatch: len(mismatch.suspects))
    devices = _listed([f"device {device.id} of {hosts[device.process_index]}" for device in suspects])
    if agreeing:
        text = f"the array {array} on {devices} differs from its {agreeing} other replicas"
    else:
        text = f"the replicas of the array {array} differ, and no majority tells which is right: {devices}"
    others = sorted({mismatch.array for mismatch in mismatches} - {array})
    return f"{text}. Replicas also differ in {_listed(others)}" if others else text


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more
