"""Assigns the layers and their weights to a pipeline's stages."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxtext.models.aux import Aux, renumbered, without_silent_layers
from maxtext.models.block import Carry, Weights
from maxtext.models.context import Context, context_of
from maxtext.models.scan import LayerRange, LayerScan
from maxtext.parallel.pipeline import pipelined
from maxtext.parallel.rules import Rules
from maxtext.specs.model import ModelSpec
from maxtext.specs.pipeline import Pipeline


class Partitioned(NamedTuple):
    """A stacked weight, divided into the layers inside and outside a pipeline. None stands for no layers."""

    inside: Array | None  # [stage, position, ...]
    outside: Array | None  # [layer, ...]


def through_stages(
    spec: ModelSpec, plan: Pipeline, stacks: Weights, carry: Carry, context: Context
) -> tuple[Carry, Aux]:
    """Takes the carry through the layers of the pipeline, and returns it with their losses and metrics."""
    rules, size = context.target.rules, plan.layers_per_stage
    target = replace(context.target, rules=rules.within("stage"))
    numbers = np.array([plan.layers_of(stage) for stage in range(plan.stages)])  # [stage, position]
    layers = [{number: spec.layers[number] for number in numbers[:, at::size].ravel().tolist()} for at in range(size)]

    has = {name: np.isin(numbers, owners) for name, owners in spec.owners.items()}
    indices = {name: np.maximum(own.cumsum(1) - 1, 0) for name, own in has.items() if own.any()}
    of_stages = {name: stack_part(spec, plan, rules, name, stacks[name], inside=True) for name in indices}
    # Indices that all stages share stay constants, by which a scan can take a stack whole.
    constant = {name: table[0] for name, table in indices.items() if (table == table[0]).all()}

    def stage(own: Any, carry: Carry, batch: Any, repeat: Any) -> tuple[Carry, Aux]:
        weights, indices, numbers = own

        def of_repeat(table: Any) -> Any:
            return table if plan.repeats == 1 else jnp.asarray(table).reshape(-1, size)[repeat]

        scan = LayerScan(spec, weights)
        span = LayerRange(layers, *jax.tree.map(of_repeat, (numbers, indices | constant)))
        return scan.through(span, carry, context_of(spec, target, *batch)), scan.aux()

    positions = context.positions if len(context.positions) == len(context.tokens) else None
    batch = context.tokens, positions, context.segments, context.real, context.keys
    carry, aux = pipelined(plan, rules, stage, (of_stages, indices, numbers), carry, batch)
    starts = range(plan.first_layer, len(spec.layers), size)
    aux = renumbered(aux, lambda offsets: (start + each for start in starts for each in offsets))
    return carry, without_silent_layers(aux)


def stack_part(spec: ModelSpec, plan: Pipeline, rules: Rules, name: str, stack: nnx.Module, inside: bool) -> nnx.Module:
    """Returns a stack's layers inside the pipeline, or those outside. Its weights may be `Partitioned` already."""

    def one(weight: nnx.Param[Any]) -> Any:
        value = weight.get_value()
        if not isinstance(value, Partitioned):
            value = partition(spec, plan, rules, name, value, weight.logical_axes)
        return weight.replace(value.inside if inside else value.outside)

    return jax.tree.map(one, stack, is_leaf=lambda node: isinstance(node, nnx.Param))


def outside(spec: ModelSpec, plan: Pipeline | None, name: str) -> list[int]:
    """Returns the numbers of the layers that have weights in this stack, and that are in no pipeline."""
    return [n for n in spec.owners[name] if not plan or not plan.first_layer <= n < len(spec.layers)]


def partition(
    spec: ModelSpec, plan: Pipeline, rules: Rules, name: str, value: Array, axes: tuple[str, ...]
) -> Partitioned:
    """Divides one weight of the stack `name` between the stages and the layers outside the pipeline."""
    owners = spec.owners[name]
    own = [[owners.index(n) for n in plan.layers_of(stage) if n in owners] for stage in range(plan.stages)]
    table = np.array([row + [0] * (max(map(len, own)) - len(row)) for row in own], int)
    first, *rest = rules.weight("a weight", value.shape, axes).spec or (None,)
    by_stage = jax.P("stage", None, *rules.within("stage").weight("a weight", value.shape[1:], axes).spec)

    def rows(numbers: np.ndarray) -> Array:
        return rules.place(value[numbers], *[None] * numbers.ndim, *rest)

    if not table.size:
        return Partitioned(None, value)
    # Left to itself, the compiler would gather the whole stack over the stages.
    if table.ravel().tolist() == list(range(len(value))):
        inside = value.reshape(*table.shape, *value.shape[1:])
    elif first:
        inside = rules.shard_map(
            partial(_exchanged, table, len(value) // plan.stages), [jax.P(first, *rest)], by_stage
        )(value)
    elif split := [dimension for dimension, place in enumerate(rest) if place and "stage" in place]:
        exchange = partial(jax.lax.all_to_all, axis_name="stage", split_axis=0, concat_axis=2 + split[0], tiled=True)
        inside = rules.shard_map(exchange, [jax.P(None, None, *rest)], by_stage)(rows(table))
    else:
        inside = rows(table)
    others = [owners.index(number) for number in outside(spec, plan, name)]
    return Partitioned(rules.place(inside, *by_stage), rows(np.array(others)) if others else None)


def _exchanged(table: np.ndarray, held: int, part: Array) -> Array:
    """Exchanges layers between stages that each store `held` consecutive ones. Each gets its row of `table`."""
    senders, stages = table // held, range(len(table))
    wanted = [[table[taker, senders[taker] == sender] % held for taker in stages] for sender in stages]
    most = max(len(rows) for each in wanted for rows in each)
    sent = np.array([[np.pad(rows, (0, most - len(rows))) for rows in each] for each in wanted])
    earlier = np.array([[np.sum(row[:slot] == row[slot]) for slot in range(len(row))] for row in senders])
    own = jax.lax.axis_index("stage")
    arrived = jax.lax.all_to_all(part[jnp.asarray(sent)[own]], "stage", 0, 0)
    return jax.lax.collapse(arrived, 0, 2)[jnp.asarray(senders * most + earlier)[own]][None]
