"""Runs layers whose weights are in stacks: a scan over each repeating period, with the period's layers unrolled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from maxtext.layers.moe.router import RouterSums
from maxtext.models.block import Parts, Reports, joined, reporting_layer
from maxtext.models.context import Context
from maxtext.models.remat import rematerialised
from maxtext.specs.model import LayerSpec
from maxtext.specs.periods import Run, runs

Leaves = dict[str, list[Array]]  # The arrays of each stack.


class Slots(NamedTuple):
    """The places through which x goes in turn. In a pipeline, a place has another layer in each stage."""

    layers: Sequence[Mapping[int, LayerSpec]]  # Those that each may have, by number.
    numbers: Any  # [slot]: the one that it has.
    rows: dict[str, Any]  # For each stack, [slot]: the row with that layer's weights.


class Walk:
    """Takes x through layers, in one go or in several, and gathers their reports."""

    def __init__(self, stacks: Parts) -> None:
        self.stacks = stacks
        self.sinks = {name: jax.tree.leaves(stack) for name, stack in stacks.items() if not _is_unstacked(stack)}
        self.reports: list[Reports] = []

    def through(self, slots: Slots, x: Array, context: Context) -> Array:
        kinds = [frozenset(layers.values()) for layers in slots.layers]
        for run in runs(kinds) if context.target.tuning.scan_layers else map(Run, range(len(kinds))):
            x, self.sinks, reports = _run(run, self.stacks, slots, x, self.sinks, context)
            self.reports.append(reports)
        return x

    def by_layer(self) -> Reports:
        return joined(jnp.concatenate, self.reports)


def nth(part: nnx.Module, index: int | Array) -> Any:
    """One layer of a stack."""
    return jax.tree.map(lambda weight: weight[index], part, is_leaf=lambda node: isinstance(node, tuple))


def _run(run: Run, stacks: Parts, slots: Slots, x: Array, sinks: Leaves, context: Context) -> tuple[Array, Leaves, Any]:
    places = [slice(run.start + offset, run.end, run.period) for offset in range(run.period)]
    layers = [{number: layer for each in slots.layers[place] for number, layer in each.items()} for place in places]
    items = [_item(stacks, slots, place, each, run.repeats > 1) for place, each in zip(places, layers, strict=True)]
    # Between the layers of a period, a barrier keeps XLA from recomputing them all at once.
    in_loop = run.period == 1 and run.repeats > 1

    def period(carry: tuple[Array, Leaves], items: list[Any]) -> tuple[tuple[Array, Leaves], Any]:
        (x, sinks), reports = carry, []
        for own, (number, given, rows) in zip(layers, items, strict=True):
            x, sinks, sums = _layer(stacks, given, rows, x, sinks, replace(context, layers=own, number=number), in_loop)
            reports.append(sums)
        return (x, sinks), joined(jnp.stack, reports)

    if run.repeats == 1:
        (x, sinks), sums = period((x, sinks), jax.tree.map(lambda array: array[0], items))
        return x, sinks, sums
    picked = {name: sinks[name] for _, _, rows in items for name in rows}
    (x, picked), sums = _scan_with_joined_reports(period, (x, picked), items)
    return x, sinks | picked, jax.tree.map(lambda array: lax.collapse(array, 0, 2), sums)


def _scan_with_joined_reports(period: Callable[..., Any], carry: Any, items: Any) -> tuple[Any, Reports]:
    """Scans with the routers' sums in one array, since each array of results costs a kernel in every layer."""

    def joining(carry: Any, item: Any) -> tuple[Any, Any]:
        carry, reports = period(carry, item)
        return carry, reports._replace(routers=reports.routers and reports.routers.joined())

    carry, reports = lax.scan(joining, carry, items)
    return carry, reports._replace(routers=None if reports.routers is None else RouterSums.split(reports.routers))


def _item(stacks: Parts, slots: Slots, place: slice, layers: Mapping[int, LayerSpec], scanned: bool) -> Any:
    """For one place in a period: its layers' numbers, the stacks that a scan can take whole, and the others' rows."""
    own = {name for layer in layers.values() for name in (layer.mixer, layer.feed_forward)}
    others = {name for each in slots.layers for layer in each.values() for name in (layer.mixer, layer.feed_forward)}
    others |= {name for layer in layers.values() for name in layer.lacks}
    rows = {name: rows[place] for name, rows in slots.rows.items() if name in own or name not in others}

    def is_whole(name: str) -> bool:
        lengths = {len(weight) for weight in jax.tree.leaves(stacks[name])}
        return isinstance(rows[name], np.ndarray) and all(rows[name].tolist() == list(range(n)) for n in lengths)

    whole = {name: stacks[name] for name in rows if scanned and is_whole(name)}
    return slots.numbers[place], whole, {name: rows[name] for name in rows if name not in whole}


def _layer(
    stacks: Parts, given: Parts, rows: dict[str, Any], x: Array, sinks: Leaves, context: Context, in_loop: bool
) -> tuple[Array, Leaves, Any]:
    def apply(x: Array, own: Leaves) -> tuple[Array, Leaves, Any]:
        # Picking is inside the recomputed part, or a scan would keep a copy of each layer's weights.
        parts, own = given | {name: nth(stacks[name], int(rows[name])) for name in rows if name not in own}, dict(own)
        for name in own:
            leaves, tree = jax.tree.flatten(lax.stop_gradient(stacks[name]))
            weights, own[name] = _pick(leaves, own[name], rows[name])
            parts[name] = jax.tree.unflatten(tree, weights)
        x, sums = reporting_layer(parts, x, context)
        return x, own, sums

    own = {name: sinks[name] for name in rows if name in sinks}
    x, own, sums = rematerialised(apply, context.target.tuning.kept, in_loop)(x, own)
    return x, sinks | own, sums


@jax.custom_vjp
def _pick(stack: list[Array], sink: list[Array], row: Array) -> tuple[list[Array], list[Array]]:
    """One layer's weights. Their gradient is added to that row of the sink's gradient, in place.

    The gradient of a plain index would be as large as the stack, at every layer. The sink starts as the stack itself
    and goes from layer to layer unread, so that the backward pass hands one gradient of the stack along.
    """
    return [lax.dynamic_index_in_dim(weight, row, keepdims=False) for weight in stack], sink


def _pick_backward(row: Array, gradients: tuple[list[Array], list[Array]]) -> tuple[None, list[Array], None]:
    def added(one: Array, whole: Array) -> Array:
        return lax.dynamic_update_index_in_dim(
            whole, lax.dynamic_index_in_dim(whole, row, keepdims=False) + one, row, 0
        )

    return None, list(map(added, *gradients)), None


# Calling `_pick` itself here would count as a use of the sink, which a scan would then save for every layer.
_pick.defvjp(lambda stack, sink, row: (_pick.fun(stack, sink, row), row), _pick_backward)


def _is_unstacked(stack: nnx.Module) -> bool:
    """As `transformer.unstack_layers` leaves it."""
    return any(isinstance(leaf, tuple) for leaf in jax.tree.leaves(stack, is_leaf=lambda node: isinstance(node, tuple)))
