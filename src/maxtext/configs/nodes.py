"""Converts a GPU topology, such as h100-64, to a number of nodes."""

import re

from maxtext.configs.files import CONFIGS, read_table
from maxtext.errors import InputError

GPUS_PER_NODE = 8


def in_nodes(name: str, slices: int) -> tuple[str, int]:
    """Returns a topology and its number of slices, with GPUs split so that each slice is at most one node."""
    if not (parts := re.fullmatch(r"(.+)-(\d{1,9})", name.lower())):
        return name, slices
    chip, gpus = read_table(CONFIGS / "hardware.yml").get(parts[1], {}), int(parts[2])
    per_node = chip.get("gpus_per_node", GPUS_PER_NODE)
    if chip.get("platform") != "gpu" or gpus <= per_node:
        return name, slices
    nodes = gpus // per_node
    if gpus % per_node:
        near = f"{parts[1]}-{nodes * per_node} or {parts[1]}-{(nodes + 1) * per_node}"
        raise InputError(f"compile_topology={name} is no whole number of nodes of {per_node} GPUs. Use {near}.")
    if slices not in (-1, nodes):
        raise InputError(
            f"{name} is {nodes} nodes, and not {slices}. Remove compile_topology_num_slices or --num-nodes."
        )
    return f"{parts[1]}-{per_node}", nodes
