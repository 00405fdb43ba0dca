"""Lets the stages of a pipeline run different mixers at the same time, each only its own.

Stages are entries of a `vmap`, under which a branch computes all of its cases. Inside a `shard_map` a device has one
stage, and can really branch. It must not talk to other devices there, so the weights are gathered first.
Stages that differ in anything but their mixers compute each other's sublayers, and select their own result.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from maxtext.models.aux import Aux
from maxtext.models.context import Context
from maxtext.models.weights import bind, declared
from maxtext.parallel.rules import vmap_unbatched
from maxtext.specs.model import LayerSpec, Sublayer

BY_SEQUENCE = ("tokens", "real", "positions", "segments", "keys", "residual", "shared")


class PartResult(NamedTuple):
    value: Array
    shared: Mapping[str, Array]
    aux: Aux


RunPart = Callable[[Sublayer, Mapping[str, Any], Array, Context], PartResult]


def switched(role: str, run: RunPart, weights: Mapping[str, Any], x: Array, context: Context) -> PartResult:
    """Runs the part that has this role, in whichever of `context.layers` this is."""
    sublayers = list(dict.fromkeys(layer.by_role[role] for layer in context.layers.values()))
    if len(sublayers) == 1:
        return run(sublayers[0], weights, x, context)
    plan = context.target.tuning.pipeline
    own = {each.stack: weights[each.stack] for each in sublayers}
    return (_on_each_device if plan and plan.branches else _branched)(role, run, own, x, context)


def selected(cases: Sequence[tuple[Context, Any, Aux]]) -> tuple[Any, Aux]:
    """Picks this stage's own result, where every stage has computed each case. A case's context has its layers."""
    numbers = frozenset(number for context, _, _ in cases for number in context.layers)
    wanted = {name: each for _, _, aux in cases for name, each in aux.items()}
    chosen = None
    for context, value, aux in cases:
        own = value, {name: aux.get(name, each.neutral()).values for name, each in wanted.items()}
        is_own = jnp.isin(context.number, jnp.array(list(context.layers)))
        chosen = own if chosen is None else jax.tree.map(partial(jnp.where, is_own), own, chosen)
    assert chosen

    def silent(name: str) -> frozenset[int]:
        return numbers.difference(
            *(context.layers.keys() - aux[name].silent for context, _, aux in cases if name in aux)
        )

    return chosen[0], {name: replace(wanted[name], values=x, silent=silent(name)) for name, x in chosen[1].items()}


def _branched(role: str, run: RunPart, weights: Mapping[str, Any], x: Array, context: Context) -> PartResult:
    def case_of(layer: LayerSpec) -> Hashable:
        sublayer = layer.by_role[role]
        return (sublayer.stack, sublayer.part) if sublayer.part.switches_settings else sublayer

    cases = {case_of(layer): layer.by_role[role] for layer in context.layers.values()}
    if len(cases) == 1:
        return run(next(iter(cases.values())), weights, x, context)

    def run_case(case: Hashable, x: Array) -> PartResult:
        own = {number: layer for number, layer in context.layers.items() if case_of(layer) == case}
        return run(cases[case], weights, x, replace(context, layers=own))

    # Every case must give the same statistics, so each gives neutral values for those of the others.
    reported = {case: jax.eval_shape(partial(run_case, case), x).aux for case in cases}
    wanted = {name: each for aux in reported.values() for name, each in aux.items()}

    def with_all_statistics(case: Hashable, x: Array) -> PartResult:
        result, aux = run_case(case, x), {}
        for name, each in wanted.items():
            silent = frozenset(n for n, layer in context.layers.items() if name not in reported[case_of(layer)])
            aux[name] = replace(result.aux.get(name) or each.neutral(), silent=silent)
        return result._replace(aux=aux)

    return context.switch(case_of, with_all_statistics, x)


def _on_each_device(role: str, run: RunPart, modules: Any, x: Array, context: Context) -> PartResult:
    rules, weights = context.target.rules, declared(modules)
    target = replace(context.target, rules=replace(rules, on_device=True))
    matrices = {name: (each[...], each.logical_axes) for name, each in weights.items() if name.endswith(".kernel")}
    others = {name: each[...] for name, each in weights.items() if name not in matrices}
    arrays = {name: getattr(context, name) for name in BY_SEQUENCE} | {"rotations": list(context.rotations.values())}

    def local(x: Array, arrays: dict[str, Any], number: Array, others: dict[str, Array], *whole: Array) -> PartResult:
        arrays = arrays | {"rotations": dict(zip(context.rotations, arrays["rotations"], strict=True))}
        here = replace(context, target=target, number=number, unmapped_number=vmap_unbatched("stage", number), **arrays)
        return _branched(role, run, bind(modules, others | dict(zip(matrices, whole, strict=True))), x, here)

    by_sequence = jax.tree.map(lambda array: PartitionSpec(rules.batch if len(array) == len(x) else None), arrays)
    specs = [rules.stream, by_sequence, PartitionSpec(), PartitionSpec()]
    on_devices = rules.with_weights(local, specs, PartitionSpec(rules.batch), list(matrices.values()), x.dtype)
    return on_devices(x, arrays, context.number, others)
