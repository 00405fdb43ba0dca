"""Deals the layers out to a pipeline's stages."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxtext.layers.experts.router import RouterSums
from maxtext.models.block import Parts, Reports
from maxtext.models.context import Context, context_of
from maxtext.models.scan import Slots, Walk
from maxtext.parallel.pipeline import pipelined
from maxtext.parallel.rules import Rules
from maxtext.specs.model import ModelSpec
from maxtext.specs.splits import Pipeline


def through_stages(
    spec: ModelSpec, plan: Pipeline, stacks: Parts, x: Array, context: Context
) -> tuple[Array, RouterSums | None]:
    x, reports = reporting_stages(spec, plan, stacks, x, context)
    return x, reports.routers


def reporting_stages(
    spec: ModelSpec, plan: Pipeline, stacks: Parts, x: Array, context: Context
) -> tuple[Array, Reports]:
    rules, size = context.target.rules, plan.layers_per_stage
    target = replace(context.target, rules=rules.within("stage"))
    numbers = np.array([plan.layers_of(stage) for stage in range(plan.stages)])  # [stage, slot]
    layers = [
        {number: spec.layers[number] for number in numbers[:, slot::size].ravel().tolist()} for slot in range(size)
    ]

    dealt, rows = {}, {}
    for name, owners in spec.owners.items():
        has = np.isin(numbers, owners)
        if has.any():
            own = [[owners.index(number) for number in row[mask]] for row, mask in zip(numbers, has, strict=True)]
            dealt[name] = _dealt(
                rules, stacks[name], np.array([row + [0] * (has.sum(1).max() - len(row)) for row in own])
            )
            rows[name] = np.maximum(has.cumsum(1) - 1, 0)
    # Rows that all stages share stay constants, by which a scan can take a stack whole.
    shared = {name: table[0] for name, table in rows.items() if (table == table[0]).all()}

    def stage(own: Any, x: Array, beside: Any, repeat: Any) -> tuple[Array, Reports]:
        parts, rows, numbers = own

        def of_repeat(table: Any) -> Any:
            return table if plan.repeats == 1 else jnp.asarray(table).reshape(-1, size)[repeat]

        slots = Slots(layers, *jax.tree.map(of_repeat, (numbers, rows | shared)))
        walk = Walk(parts)
        return walk.through(slots, x, context_of(spec, target, *beside)), walk.by_layer()

    positions = context.positions if len(context.positions) == len(x) else None
    beside = context.tokens, positions, context.segments, context.real, context.keys
    return pipelined(plan, rules, stage, (dealt, rows, numbers), x, beside)


def _dealt(rules: Rules, stack: nnx.Module, table: np.ndarray) -> nnx.Module:
    """Each weight as [stage, slot, ...], from the rows of its stack that `table` names."""

    def deal(weight: nnx.Param[Any]) -> nnx.Param[Any]:
        value, axes = weight[...], weight.logical_axes
        if table.ravel().tolist() == list(range(len(value))):
            value = value.reshape(*table.shape, *value.shape[1:])
        else:
            value = rules.place(value[table], None, None, *tuple(rules.weight("a weight", value.shape, axes).spec)[1:])
        value = rules.place(value, "stage", None, *rules.within("stage").weight("a weight", value.shape[2:], axes).spec)
        return jax.tree.map(lambda _: value, weight)

    return jax.tree.map(deal, stack, is_leaf=lambda node: isinstance(node, nnx.Param))
