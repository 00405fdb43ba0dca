"""Lets the stages of a pipeline run different mixers at the same time, each only its own.

Stages are entries of a `vmap`, under which a branch computes all of its cases. Inside a `shard_map` a device has one
stage, and can really branch. It must not talk to other devices there, so the weights are gathered first.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from maxtext.models.context import Context
from maxtext.models.weights import bind, declared
from maxtext.parallel.rules import own_entry


def mixed(parts: dict[str, Any], x: Array, context: Context) -> tuple[Array, Array | None]:
    """The output of this layer's mixer and, if the context asks, the largest attention logit of each [row, head]."""
    layers, plan = context.layers.values(), context.target.tuning.pipeline
    if plan and plan.branches and len({(layer.mixer, layer.attention) for layer in layers}) > 1:
        return _on_each_device({layer.mixer: parts[layer.mixer] for layer in layers}, x, context)
    return _switched(parts, x, context)


def _switched(parts: dict[str, Any], x: Array, context: Context) -> tuple[Array, Array | None]:
    def run(name: str, x: Array) -> tuple[Array, Array | None]:
        if hasattr(parts[name], "watched"):
            return parts[name].watched(x, context)
        heads = context.watched_heads
        return parts[name](x, context), jnp.full((len(x), heads), -jnp.inf, jnp.float32) if heads else None

    return context.switch(lambda layer: layer.mixer, run, x)


def _on_each_device(mixers: Any, x: Array, context: Context) -> tuple[Array, Array | None]:
    rules, weights = context.target.rules, declared(mixers)
    target = replace(context.target, rules=replace(rules, on_device=True))
    matrices = {name: (each[...], each.logical_axes) for name, each in weights.items() if name.endswith(".kernel")}
    others = {name: each[...] for name, each in weights.items() if name not in matrices}
    by_row = {name: getattr(context, name) for name in ("tokens", "real", "positions", "segments", "keys")}
    by_row["rotations"] = list(context.rotations.values())

    def local(x: Array, by_row: dict[str, Any], number: Array, others: dict[str, Array], *whole: Array) -> Any:
        by_row = by_row | {"rotations": dict(zip(context.rotations, by_row["rotations"], strict=True))}
        here = replace(context, target=target, number=number, like=own_entry("stage", number), **by_row)
        return _switched(bind(mixers, others | dict(zip(matrices, whole, strict=True))), x, here)

    rows = jax.tree.map(lambda array: PartitionSpec(rules.batch if len(array) == len(x) else None), by_row)
    specs = [rules.stream, rows, PartitionSpec(), PartitionSpec()]
    results = rules.stream, PartitionSpec(rules.batch)
    on_devices = rules.with_weights(local, specs, results, list(matrices.values()), x.dtype)
    return on_devices(x, by_row, context.number, others)
