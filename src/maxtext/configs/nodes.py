"""Reads a number of GPUs, such as h100-64, as so many nodes."""

import re

from maxtext.configs.files import CONFIGS, read_table
from maxtext.errors import InputError

GPUS_PER_NODE = 8


def in_nodes(name: str, slices: int) -> tuple[str, int]:
    """A topology and its number of slices, in which the topology is at most one node."""
    if not (parts := re.fullmatch(r"(.+)-(\d{1,9})", name.lower())):
        return name, slices
    chip, gpus = read_table(CONFIGS / "hardware.yml").get(parts[1], {}), int(parts[2])
    if chip.get("platform") != "gpu" or gpus <= (each := chip.get("gpus_per_node", GPUS_PER_NODE)):
        return name, slices
    nodes = gpus // each
    if gpus % each:
        near = f"{parts[1]}-{nodes * each} or {parts[1]}-{(nodes + 1) * each}"
        raise InputError(f"compile_topology={name} is no whole number of nodes of {each} GPUs. Use {near}.")
    if slices not in (-1, nodes):
        raise InputError(
            f"{name} is {nodes} nodes, and not {slices}. Remove compile_topology_num_slices or --num-nodes."
        )
    return f"{parts[1]}-{each}", nodes
