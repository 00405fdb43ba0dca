"""Lets the stages of a pipeline run different mixers at the same time, each only its own.

Stages are entries of a `vmap`, under which a branch computes all of its cases. Inside a `shard_map` a device has one
stage, and can really branch. It must not talk to other devices there, so the weights are gathered first.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from maxtext.models.aux import Aux, Reported
from maxtext.models.context import Context
from maxtext.models.weights import bind, declared
from maxtext.parallel.rules import vmap_unbatched
from maxtext.specs.model import Sublayer

BY_SEQUENCE = ("tokens", "real", "positions", "segments", "keys", "residual", "shared")


class PartResult(NamedTuple):
    value: Array
    shared: Mapping[str, Array]
    aux: Aux


RunPart = Callable[[Sublayer, Mapping[str, Any], Array, Context], PartResult]


def switched(index: int, run: RunPart, weights: Mapping[str, Any], x: Array, context: Context) -> PartResult:
    """Runs the part of sublayer `index`, in whichever of `context.layers` this is."""
    sublayers = list(dict.fromkeys(layer.sublayers[index] for layer in context.layers.values()))
    if len(sublayers) == 1:
        return run(sublayers[0], weights, x, context)
    plan = context.target.tuning.pipeline
    own = {each.stack: weights[each.stack] for each in sublayers}
    return (_on_each_device if plan and plan.branches else _branched)(index, run, own, x, context)


def _branched(index: int, run: RunPart, weights: Mapping[str, Any], x: Array, context: Context) -> PartResult:
    def case_of(sublayer: Sublayer) -> Hashable:
        return sublayer.stack if sublayer.part.switches_settings else sublayer

    cases = {case_of(layer.sublayers[index]): layer.sublayers[index] for layer in context.layers.values()}
    if len(cases) == 1:
        return run(next(iter(cases.values())), weights, x, context)

    # Every case must give the same statistics, so each gives neutral values for those of the others.
    wanted: Aux = {}
    for sublayer in cases.values():
        wanted |= jax.eval_shape(lambda x, sublayer=sublayer: run(sublayer, weights, x, context).aux, x)

    def run_case(case: Hashable, x: Array) -> PartResult:
        result = run(cases[case], weights, x, context)
        return result._replace(aux={name: _neutral(each) for name, each in wanted.items()} | result.aux)

    return context.switch(lambda layer: case_of(layer.sublayers[index]), run_case, x)


def _neutral(like: Reported) -> Reported:
    return replace(like, values=jnp.full(like.values.shape, like.reduction.identity, like.values.dtype))


def _on_each_device(index: int, run: RunPart, modules: Any, x: Array, context: Context) -> PartResult:
    rules, weights = context.target.rules, declared(modules)
    target = replace(context.target, rules=replace(rules, on_device=True))
    matrices = {name: (each[...], each.logical_axes) for name, each in weights.items() if name.endswith(".kernel")}
    others = {name: each[...] for name, each in weights.items() if name not in matrices}
    arrays = {name: getattr(context, name) for name in BY_SEQUENCE} | {"rotations": list(context.rotations.values())}

    def local(x: Array, arrays: dict[str, Any], number: Array, others: dict[str, Array], *whole: Array) -> PartResult:
        arrays = arrays | {"rotations": dict(zip(context.rotations, arrays["rotations"], strict=True))}
        here = replace(context, target=target, number=number, unmapped_number=vmap_unbatched("stage", number), **arrays)
        return _branched(index, run, bind(modules, others | dict(zip(matrices, whole, strict=True))), x, here)

    by_sequence = jax.tree.map(lambda array: PartitionSpec(rules.batch if len(array) == len(x) else None), arrays)
    specs = [rules.stream, by_sequence, PartitionSpec(), PartitionSpec()]
    on_devices = rules.with_weights(local, specs, PartitionSpec(rules.batch), list(matrices.values()), x.dtype)
    return on_devices(x, arrays, context.number, others)
