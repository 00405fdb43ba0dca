"""Translates between XPK's device types and the names of `compile_topology`."""

from typing import NamedTuple

from maxtext.configs.nodes import in_nodes
from maxtext.configs.schema import Config
from maxtext.errors import InputError, note
from maxtext.specs.hardware import Topology, named_topologies, topology

GPU_NODES = {
    "h100-80gb-8": "a3-highgpu-8g",
    "h100-mega-80gb-8": "a3-megagpu-8g",
    "h200-141gb-8": "a3-ultragpu-8g",
    "b200-8": "a4-highgpu-8g",
    "gb200-4": "a4x-highgpu-4g",
    "a100-40gb-8": "a2-highgpu-8g",
    "a100-40gb-1": "a2-highgpu-1g",
}
ARM_NODES = ("gb200-4",)


class Machines(NamedTuple):
    """The slices or GPU nodes that a job asks for."""

    topology: Topology
    device_type: str
    slices: int  # Or GPU nodes.

    @property
    def devices(self) -> int:
        return self.topology.devices * self.slices

    @property
    def arguments(self) -> list[str]:
        """The options that ask xpk for these machines. On GPUs, it silently ignores --num-slices."""
        if self.topology.chip.platform == "tpu":
            return ["--tpu-type", self.device_type, "--num-slices", str(self.slices)]
        return ["--device-type", self.device_type, "--num-nodes", str(self.slices)]


def machines(config: Config, device_type: str | None, count: int | None, for_xpk: bool = True) -> Machines:
    """Returns the machines that the config's keys or XPK's options name, which must agree if both are given.

    A node of GKE gets the network of its machine type.
    """
    name = config.compile_topology
    if device_type:
        node_type, nodes = in_nodes(device_type, count or -1)
        if node_type != device_type:  # As h100-64 is 8 nodes of h100-8.
            device_type, count = node_type, nodes
    count = slices_or_nodes(config, count)
    if not name and not device_type:
        raise InputError("Say what to run on: compile_topology=v6e-256 or b200-8, with compile_topology_num_slices.")
    found = topology(name or _topology_name(str(device_type)), count)
    if device_type and not _can_mean(name or device_type, topology(_topology_name(device_type))):
        raise InputError(f"compile_topology={name} is not the device type {device_type}. Keep one.")
    if config.hardware.removesuffix("_multiprocess") not in ("auto", found.chip.platform):
        raise InputError(f"hardware={config.hardware} would leave the {found.chip.name} chips idle. Remove it.")
    if config.skip_jax_distributed_system and count * found.devices > 8:
        raise InputError("skip_jax_distributed_system=true keeps the hosts from joining. Remove it.")
    xpk_type = _xpk_device_type(found, name, device_type) if for_xpk else ""
    if xpk_type in ARM_NODES:
        note(f"{xpk_type} nodes have ARM processors. Build their image with scripts/build_image.sh gpu IMAGE arm64")
    if (xpk_type or device_type) in GPU_NODES and (for_xpk or device_type not in named_topologies()):
        found = topology(GPU_NODES[xpk_type or str(device_type)])
    return Machines(found, xpk_type, count)


def slices_or_nodes(config: Config, count: int | None) -> int:
    """Returns the number of slices or nodes. `count` is the value of --num-slices or --num-nodes."""
    slices = config.compile_topology_num_slices
    if count is not None and (count < 1 or slices not in (-1, count)):
        raise InputError(f"{count} slices or nodes must be positive, and agree with compile_topology_num_slices.")
    return count or max(slices, 1)


def _topology_name(device_type: str) -> str:
    """Returns the `compile_topology` for one of XPK's device types."""
    if device_type in named_topologies():
        return device_type
    return GPU_NODES.get(device_type, device_type.replace("v5litepod", "v5e"))


def _can_mean(name: str, node: Topology) -> bool:
    """Returns whether a topology's name can mean this node. Only a machine type says which network it has."""
    found = topology(_topology_name(name))
    if name.lower() in found.chip.machines:
        return found == node
    return (found.chip.name, found.shape) == (node.chip.name, node.shape)


def _xpk_device_type(found: Topology, name: str, device_type: str | None) -> str:
    """Returns XPK's device type for a topology."""
    if found.chip.platform != "tpu":
        known = [
            xpk_type
            for xpk_type, machine_type in GPU_NODES.items()
            if _can_mean(name or str(device_type), topology(machine_type))
        ]
        if not known:
            raise InputError(f"XPK has no {name or device_type} nodes. It has {', '.join(GPU_NODES)}.")
        asked = [xpk_type for xpk_type in known if device_type in (xpk_type, GPU_NODES[xpk_type])]
        return (asked or known)[0]
    if found.chip.name == "v5e" and found.devices < 8:
        raise InputError(f"XPK has no {name or device_type}. Its smallest is v5e-8.")
    return (device_type or name).lower().replace("v5e", "v5litepod")
