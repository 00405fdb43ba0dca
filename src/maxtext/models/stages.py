"""Deals the layers out to a pipeline's stages."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxtext.models.block import Parts, run_layer
from maxtext.models.context import Context, context_of
from maxtext.models.remat import rematerialised
from maxtext.models.router import RouterSums
from maxtext.parallel.pipeline import pipelined
from maxtext.parallel.rules import Rules
from maxtext.specs.model import ModelSpec
from maxtext.specs.splits import Pipeline


def through_stages(
    spec: ModelSpec, plan: Pipeline, stacks: Parts, x: Array, context: Context
) -> tuple[Array, RouterSums | None]:
    rules, tuning = context.target.rules, context.target.tuning
    target = replace(context.target, rules=rules.within("stage"))
    numbers = np.array([plan.layers_of(stage) for stage in range(plan.stages)])  # [stage, slot]
    layers = {number: spec.layers[number] for number in sorted(numbers.ravel().tolist())}
    size = plan.layers_per_stage
    # Where all stages have the same kinds of layer at the same time, they take one branch. Otherwise they compute each.
    alike = all(layers[number] == layers[number + size] for number in layers if number + size in layers)

    dealt, slots = {}, {}
    for name, owners in spec.owners.items():
        has = np.isin(numbers, owners)
        if has.any():
            own = [[owners.index(number) for number in row[mask]] for row, mask in zip(numbers, has, strict=True)]
            dealt[name] = _dealt(
                rules, stacks[name], np.array([row + [0] * (has.sum(1).max() - len(row)) for row in own])
            )
            slots[name] = np.maximum(has.cumsum(1) - 1, 0)
    in_order = [name for name in dealt if (slots[name] == np.arange(size * plan.repeats)).all() and plan.repeats == 1]

    def stage(own: Any, x: Array, beside: Any, repeat: Any) -> tuple[Array, RouterSums | None]:
        (parts, slots, numbers), context = own, context_of(spec, target, *beside)

        def body(x: Array, item: tuple[Parts, Array]) -> tuple[Array, RouterSums | None]:
            given, slot = item[0], repeat * size + item[1]
            here = replace(
                context, layers=layers, number=numbers[slot], like=plan.first_layer + item[1] if alike else None
            )

            def apply(x: Array) -> tuple[Array, RouterSums | None]:
                picked = {name: nth(parts[name], slots[name][slot]) for name in parts if name not in given}
                return run_layer(given | picked, x, here)

            return rematerialised(apply, tuning.kept, in_loop=tuning.scan_layers)(x)

        items = {name: parts[name] for name in in_order}, jnp.arange(size)
        return jax.lax.scan(body, x, items, unroll=not tuning.scan_layers)

    positions = context.positions if len(context.positions) == len(x) else None
    beside = context.tokens, positions, context.segments, context.real, context.keys
    return pipelined(plan, rules, stage, (dealt, slots, numbers), x, beside)


def nth(part: nnx.Module, index: int | Array) -> nnx.Module:
    """One layer of a stack."""
    return jax.tree.map(lambda weight: weight[index], part, is_leaf=lambda node: isinstance(node, tuple))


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
