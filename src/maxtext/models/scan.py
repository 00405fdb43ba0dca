"""Runs layers whose weights are in stacks: a scan over each repeating period, with the period's layers unrolled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from maxtext.models.aux import Aux, joined, renumbered
from maxtext.models.block import Carry, Weights, run_layer
from maxtext.models.context import Context
from maxtext.models.remat import with_remat
from maxtext.specs.model import MTP, LayerSpec, ModelSpec
from maxtext.specs.periods import Run, runs

Leaves = dict[str, list[Array]]  # The arrays of each stack.


class LayerRange(NamedTuple):
    """Consecutive layers. In a pipeline, each position in the range is another layer in each stage."""

    layers: Sequence[Mapping[int, LayerSpec]]  # For each position, the layers that it can be, by number.
    numbers: Any  # [position]: the number of the layer that it is.
    indices: dict[str, Any]  # For each stack, [position]: the index of that layer's weights.
    first: int = 0  # The number under which the first position reports its statistics.


class LayerScan:
    """Takes the carry through ranges of layers, and gathers their losses and metrics."""

    def __init__(self, spec: ModelSpec, stacks: Weights) -> None:
        self.spec, self.stacks = spec, stacks
        self.sinks = {name: jax.tree.leaves(stack) for name, stack in stacks.items() if not _is_unstacked(stack)}
        self.reports: list[Aux] = []

    def through(self, span: LayerRange, carry: Carry, context: Context) -> Carry:
        kinds = [frozenset(layers.values()) for layers in span.layers]
        for run in runs(kinds) if context.target.tuning.scan_layers else map(Run, range(len(kinds))):
            carry = self._run(run, span, carry, context)
        return carry

    def aux(self) -> Aux:
        """Returns the statistics of all layers so far, as [layer, sequence, n]."""
        return joined(jnp.concatenate, self.reports)

    def _run(self, run: Run, span: LayerRange, carry: Carry, context: Context) -> Carry:
        places = [slice(run.start + offset, run.end, run.period) for offset in range(run.period)]
        layers = [{number: layer for each in span.layers[place] for number, layer in each.items()} for place in places]
        inputs = [self._inputs(span, place, own, run.repeats > 1) for place, own in zip(places, layers, strict=True)]
        # Between the layers of a period, a barrier keeps XLA from recomputing them all at once.
        in_loop = run.period == 1 and run.repeats > 1

        def period(state: tuple[Carry, Leaves], inputs: list[Any]) -> tuple[tuple[Carry, Leaves], Aux]:
            (carry, sinks), reports = state, []
            for offset, (number, given, indices) in enumerate(inputs):
                own = replace(context, layers=layers[offset], number=number)
                carry, sinks, aux = self._layer(given, indices, carry, sinks, own, in_loop)
                reports.append({name: replace(each, layers=(offset,)) for name, each in aux.items()})
            return (carry, sinks), joined(jnp.stack, reports)

        if run.repeats == 1:
            (carry, self.sinks), aux = period((carry, self.sinks), jax.tree.map(lambda array: array[0], inputs))
        else:
            picked = {name: self.sinks[name] for _, _, indices in inputs for name in indices}
            (carry, picked), aux = lax.scan(period, (carry, picked), inputs)
            self.sinks |= picked
            aux = jax.tree.map(lambda array: lax.collapse(array, 0, 2), aux)
        starts = range(span.first + run.start, span.first + run.end, run.period)
        self.reports.append(renumbered(aux, lambda offsets: (start + each for start in starts for each in offsets)))
        return carry

    def _inputs(self, span: LayerRange, place: slice, layers: Mapping[int, LayerSpec], scanned: bool) -> Any:
        """Returns one place's layer numbers, the stacks that a scan can take whole, and indices into the others."""
        used = {name for layer in layers.values() for name in layer.stacks} - {MTP}
        indices = {name: each[place] for name, each in span.indices.items() if name in used}

        def is_whole(name: str) -> bool:
            own, lengths = indices[name], {len(weight) for weight in jax.tree.leaves(self.stacks[name])}
            return isinstance(own, np.ndarray) and all(own.tolist() == list(range(length)) for length in lengths)

        whole = {name: self.stacks[name] for name in indices if scanned and is_whole(name)}
        return span.numbers[place], whole, {name: indices[name] for name in indices if name not in whole}

    def _layer(
        self, given: Weights, indices: dict[str, Any], carry: Carry, sinks: Leaves, context: Context, in_loop: bool
    ) -> tuple[Carry, Leaves, Aux]:
        def apply(carry: Carry, own_sinks: Leaves) -> tuple[Carry, Leaves, Aux]:
            # Picking is inside the recomputed part, or a scan would keep a copy of each layer's weights.
            weights, own_sinks = dict(given), dict(own_sinks)
            for name, index in indices.items():
                if name in own_sinks:
                    leaves, tree = jax.tree.flatten(lax.stop_gradient(self.stacks[name]))
                    leaves, own_sinks[name] = _pick(leaves, own_sinks[name], index)
                    weights[name] = jax.tree.unflatten(tree, leaves)
                else:
                    weights[name] = nth(self.stacks[name], int(index))
            after, aux = run_layer(self.spec, weights, carry, context)
            # A shared array that the layer leaves alone is no result of it, so a scan does not save it for each layer.
            changed = {name: value for name, value in after.shared.items() if value is not carry.shared[name]}
            return Carry(after.stream, changed), own_sinks, aux

        own_sinks = {name: sinks[name] for name in indices if name in sinks}
        after, own_sinks, aux = with_remat(apply, context.target.tuning.remat, in_loop)(carry, own_sinks)
        return Carry(after.stream, {**carry.shared, **after.shared}), sinks | own_sinks, aux


def nth(part: nnx.Module, index: int | Array) -> Any:
    """Returns one layer's weights from a stack."""
    return jax.tree.map(lambda weight: weight[index], part, is_leaf=lambda node: isinstance(node, tuple))


@jax.custom_vjp
def _pick(stack: list[Array], sink: list[Array], index: Array) -> tuple[list[Array], list[Array]]:
    """Returns one layer's weights. Their gradient is added to that index of the sink's gradient, in place.

    The gradient of a plain index would be as large as the stack, at every layer. The sink starts as the stack itself
    and goes from layer to layer unread, so that the backward pass hands one gradient of the stack along.
    """
    return [lax.dynamic_index_in_dim(weight, index, keepdims=False) for weight in stack], sink


def _pick_backward(index: Array, gradients: tuple[list[Array], list[Array]]) -> tuple[None, list[Array], None]:
    def added(one: Array, whole: Array) -> Array:
        return lax.dynamic_update_index_in_dim(
            whole, lax.dynamic_index_in_dim(whole, index, keepdims=False) + one, index, 0
        )

    return None, list(map(added, *gradients)), None


# Calling `_pick` itself here would count as a use of the sink, which a scan would then save for every layer.
_pick.defvjp(lambda stack, sink, index: (_pick.fun(stack, sink, index), index), _pick_backward)


def _is_unstacked(stack: nnx.Module) -> bool:
    """Returns whether `transformer.unstack_layers` has made each of a stack's weights a tuple of layers."""
    return any(isinstance(leaf, tuple) for leaf in jax.tree.leaves(stack, is_leaf=lambda node: isinstance(node, tuple)))
