"""Assigns the layers and their weights to a pipeline's stages."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxtext.layers.moe.router import RouterSums
from maxtext.models.block import Parts, Reports
from maxtext.models.context import Context, context_of
from maxtext.models.scan import Slots, Walk
from maxtext.parallel.pipeline import pipelined
from maxtext.parallel.rules import Rules
from maxtext.specs.model import ModelSpec
from maxtext.specs.splits import Pipeline


class Dealt(NamedTuple):
    """A stacked weight, divided for a pipeline. None where it has no such layers."""

    inside: Array | None  # [stage, slot, ...]
    outside: Array | None  # [layer, ...]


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

    has = {name: np.isin(numbers, owners) for name, owners in spec.owners.items()}
    rows = {name: np.maximum(own.cumsum(1) - 1, 0) for name, own in has.items() if own.any()}
    dealt = {name: side(spec, plan, rules, name, stacks[name], inside=True) for name in rows}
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


def side(spec: ModelSpec, plan: Pipeline, rules: Rules, name: str, stack: nnx.Module, inside: bool) -> nnx.Module:
    """The layers of a stack that are in the pipeline, or those that are not. It may have been dealt already."""

    def one(weight: nnx.Param[Any]) -> Any:
        value = weight.get_value()
        value = value if isinstance(value, Dealt) else deal(spec, plan, rules, name, value, weight.logical_axes)
        return weight.replace(value.inside if inside else value.outside)

    return jax.tree.map(one, stack, is_leaf=lambda node: isinstance(node, nnx.Param))


def outside(spec: ModelSpec, plan: Pipeline | None, name: str) -> list[int]:
    """The layers that have this stack's part, and that are in no pipeline."""
    return [n for n in spec.owners[name] if not plan or not plan.first_layer <= n < len(spec.layers)]


def deal(spec: ModelSpec, plan: Pipeline, rules: Rules, name: str, value: Array, axes: tuple[str, ...]) -> Dealt:
    """One weight of the stack `name`."""
    owners = spec.owners[name]
    own = [[owners.index(n) for n in plan.layers_of(stage) if n in owners] for stage in range(plan.stages)]
    table = np.array([row + [0] * (max(map(len, own)) - len(row)) for row in own], int)
    first, *rest = rules.weight("a weight", value.shape, axes).spec or (None,)
    by_stage = jax.P("stage", None, *rules.within("stage").weight("a weight", value.shape[1:], axes).spec)

    def rows(numbers: np.ndarray) -> Array:
        return rules.place(value[numbers], *[None] * numbers.ndim, *rest)

    if not table.size:
        return Dealt(None, value)
    # Left to itself, the compiler would gather the whole stack over the stages.
    if table.ravel().tolist() == list(range(len(value))):
        inside = value.reshape(*table.shape, *value.shape[1:])
    elif first:
        inside = rules.local(partial(_traded, table, len(value) // plan.stages), [jax.P(first, *rest)], by_stage)(value)
    elif split := [side for side, place in enumerate(rest) if place and "stage" in place]:
        exchange = partial(jax.lax.all_to_all, axis_name="stage", split_axis=0, concat_axis=2 + split[0], tiled=True)
        inside = rules.local(exchange, [jax.P(None, None, *rest)], by_stage)(rows(table))
    else:
        inside = rows(table)
    others = [owners.index(number) for number in outside(spec, plan, name)]
    return Dealt(rules.place(inside, *by_stage), rows(np.array(others)) if others else None)


def _traded(table: np.ndarray, held: int, part: Array) -> Array:
    """On a stage that holds the next `held` layers of a stack: [1, slot, ...], with those of its row of `table`."""
    senders, stages = table // held, range(len(table))
    wanted = [[table[taker, senders[taker] == sender] % held for taker in stages] for sender in stages]
    most = max(len(rows) for each in wanted for rows in each)
    sent = np.array([[np.pad(rows, (0, most - len(rows))) for rows in each] for each in wanted])
    earlier = np.array([[np.sum(row[:slot] == row[slot]) for slot in range(len(row))] for row in senders])
    own = jax.lax.axis_index("stage")
    arrived = jax.lax.all_to_all(part[jnp.asarray(sent)[own]], "stage", 0, 0)
    return jax.lax.collapse(arrived, 0, 2)[jnp.asarray(senders * most + earlier)[own]][None]
