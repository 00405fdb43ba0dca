"""Which devices form the groups of each axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from maxtext.planner.inputs import Cluster, Parallelism

# An axis is some digits of a device's number, each as (stride, size).
Digits = tuple[tuple[int, int], ...]
# fsdp shares a copy, and dp joins the copies within one of DiLoCo's replicas. ep lies over the others.
Placement = dict[str, Digits]


def size_of(digits: Digits) -> int:
    return math.prod(size for _, size in digits)


def within(digits: Digits, devices: int) -> int:
    """Returns how many devices of a group lie in one block of `devices` consecutive devices."""
    return math.prod(min(size, max(devices // stride, 1)) for stride, size in digits)


def usual_placement(devices: int, parallelism: Parallelism) -> Placement:
    """Returns the placement in which the axes with the most traffic join the closest devices."""
    tp, cp, pp, replicas = parallelism.tp, parallelism.cp, parallelism.pp, parallelism.diloco_replicas
    dp = max(devices // (tp * cp * pp * replicas), 1)
    group = min(parallelism.fsdp_shard_group_size or dp, dp) if parallelism.zero_stage > 1 else 1
    placement: Placement = {"ep": ((tp * cp if parallelism.expert_tp else 1, parallelism.ep),)}
    stride = 1
    for axis, size in {"tp": tp, "cp": cp, "fsdp": group, "dp": dp // group, "pp": pp, "diloco": replicas}.items():
        placement[axis] = ((stride, size),)
        stride *= size
    return placement


class DeviceRanks(NamedTuple):
    """A device's node and rack, and its rank along each axis."""

    device: int
    node: int
    rack: int
    tp_lane: int
    cp_lane: int
    ep_lane: int
    pp_stage: int
    fsdp_rank: int
    replica_group: int
    dp_rank: int
    diloco_replica: int


@dataclass(frozen=True)
class DeviceMap(Sequence[DeviceRanks]):
    """The ranks of every device, each computed on demand."""

    cluster: Cluster
    placement: Placement

    def __len__(self) -> int:
        return self.cluster.devices

    def __getitem__(self, index: Any) -> Any:
        device = range(len(self))[index]
        if isinstance(device, range):
            return [self[number] for number in device]

        def along(*axes: str) -> int:
            rank = 0
            for stride, size in reversed([digit for axis in axes for digit in self.placement[axis]]):
                rank = rank * size + device // stride % size
            return rank

        node = device // self.cluster.devices_per_node
        ranks = (along(*axes.split()) for axes in ("tp", "cp", "ep", "pp", "fsdp", "dp diloco", "fsdp dp diloco"))
        rack = node // (self.cluster.nodes_per_rack or self.cluster.num_nodes)
        return DeviceRanks._make((device, node, rack, *ranks, along("diloco")))
