"""Chooses the mesh axes that shard each dimension of a weight, for the trainer, its checks and the planner."""

import math
from collections.abc import Mapping, Sequence

from maxtext.configs.fields import divisors
from maxtext.errors import InputError
from maxtext.layers.table import LORA_RANK, TENSOR_PARALLEL
from maxtext.specs import sharded_table
from maxtext.specs.layout import TENSOR

Axes = tuple[str, ...]


def weight_axes(
    name: str,
    shape: Sequence[int],
    logical_axes: Sequence[str],
    mesh: Mapping[str, int],
    over_data: bool = False,
    stages_hold_runs: bool = True,
) -> list[Axes]:
    """Returns the mesh axes that shard each dimension of a weight, or raises if they cannot divide it.

    `logical_axes` name its last dimensions, and any before them stack layers. `mesh` has the sizes of the axes of one
    replica of DiLoCo. `over_data` is for the state of shard_optimizer_over_data. `stages_hold_runs` says that each
    stage of a pipeline runs the next equal part of every stack.
    """
    stacked = len(shape) - len(logical_axes)
    found: list[Axes] = [()] * len(shape)
    if tuple(logical_axes) == sharded_table.AXES:
        return [*found[:stacked], *sharded_table.table_axes(shape[stacked:], mesh)]

    def dims(*logical: str) -> list[int]:
        return [stacked + logical_axes.index(axis) for axis in logical if axis in logical_axes]

    def ways(axes: Axes) -> int:
        return math.prod(mesh.get(axis, 1) for axis in axes)

    def split(over: Axes, choices: list[int]) -> bool:
        """Shards the first of the dimensions `choices` that `over` divides, and returns whether there was one."""
        for dim in choices:
            if shape[dim] % ways(found[dim] + over) == 0:
                found[dim] += tuple(axis for axis in over if axis in mesh)
                return True
        return False

    if "expert" in logical_axes and not split(("expert",), dims("expert")):
        count = shape[dims("expert")[0]]
        raise InputError(
            f"ici_expert_parallelism x dcn_expert_parallelism is {mesh['expert']}, which must divide "
            f"num_experts={count}. Use one of {divisors(count)}."
        )
    split(TENSOR, dims(*TENSOR_PARALLEL))
    fsdp: Axes = ("fsdp", "context")
    if "expert" not in logical_axes:  # The expert axis partitions the experts. For all other weights, it is more FSDP.
        fsdp += ("expert",)
    if over_data:
        fsdp += ("data",)
    is_matrix = len(set(logical_axes) - {"expert"}) > 1  # A vector is not worth gathering.
    choices = dims("embed", *TENSOR_PARALLEL) if is_matrix else []
    if choices and not split(fsdp, choices) and LORA_RANK not in logical_axes:  # An adapter is small, and stays whole.
        if over_data:
            raise InputError(
                f"shard_optimizer_over_data cannot split {name} {tuple(shape)} {ways(fsdp)} ways. Turn it off."
            )
        raise InputError(
            f"{name} of shape {tuple(shape)} cannot be split {ways(fsdp)} ways. Choose an ici_fsdp_parallelism (times "
            "dcn_fsdp_parallelism) that divides base_emb_dim, and give the other devices to ici_data_parallelism."
        )
    split(("fsdp_transpose", "core"), dims(*TENSOR_PARALLEL, "embed"))
    layers = [0] * stacked
    split(("stage",), layers + choices if stages_hold_runs else choices + layers)
    return found
