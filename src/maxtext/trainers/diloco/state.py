"""The state of all replicas and of the outer optimizer, and where it lives."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext.configs.schema import Diloco


@dataclass(frozen=True)
class Weight:
    """What a sync needs to know of a weight."""

    own: PartitionSpec  # Within a replica.
    spread: PartitionSpec  # Over all devices.
    shared: PartitionSpec  # Of the global weight.
    layers: tuple[int, ...]  # Those that it stacks, if any.


@struct.dataclass
class DiLoCoTrainState:
    step: Array
    params: Any  # The global weights.
    inner_state: Any  # The replicas' states, stacked.
    outer_momentum: Any
    mesh: Mesh = struct.field(pytree_node=False)
    weights: tuple[Weight, ...] = struct.field(pytree_node=False)  # One for each leaf of `params`.


def shardings(
    config: Diloco, mesh: Mesh, inner: Any, layers: Mapping[str, tuple[int, ...]] | None = None
) -> DiLoCoTrainState:
    """`inner` is one replica's state, or its shapes. `layers` has those of each stacked weight, by name.

    Without `layers`, a weight whose name has that word stacks them on its first axis.
    """

    def own(array: Any) -> NamedSharding:
        sharding = getattr(array, "sharding", None)
        if not isinstance(sharding, NamedSharding):
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(mesh, without_replicas(sharding.spec), memory_kind=sharding.memory_kind)

    def describe(path: Any, array: Any) -> Weight:
        name, spec = jax.tree_util.keystr(path, simple=True, separator="."), own(array).spec
        guessed = tuple(range(array.shape[0])) if "layers" in name and array.shape else ()
        spread = _spread(mesh, array.shape, spec)
        # A replica can round its difference from the global weights only if it has them.
        shared = spread if config.diloco_communication_dtype == "float32" else spec
        return Weight(spec, spread, shared, guessed if layers is None else layers.get(name, ()))

    weights = jax.tree.map_with_path(describe, inner.params)
    return DiLoCoTrainState(
        step=NamedSharding(mesh, PartitionSpec()),  # type: ignore[arg-type]
        params=jax.tree.map(lambda weight: NamedSharding(mesh, weight.shared), weights),
        inner_state=jax.tree.map(lambda array: own(array).update(spec=("diloco", *own(array).spec)), inner),
        outer_momentum=jax.tree.map(lambda weight: NamedSharding(mesh, weight.spread), weights),
        mesh=mesh,
        weights=tuple(jax.tree.leaves(weights)),
    )


def initial(like: DiLoCoTrainState, replicas: int, inner: Any) -> DiLoCoTrainState:
    """Every replica starts as `inner`."""
    return DiLoCoTrainState(
        step=jnp.asarray(inner.step, jnp.int32),
        params=inner.params,
        inner_state=jax.tree.map(lambda array: jnp.broadcast_to(array, (replicas, *jnp.shape(array))), inner),
        outer_momentum=jax.tree.map(lambda weight: jnp.zeros(weight.shape), inner.params),
        mesh=like.mesh,
        weights=like.weights,
    )


def without_replicas(spec: PartitionSpec) -> PartitionSpec:
    return PartitionSpec(*(tuple(axis for axis in _axes(place) if axis != "diloco") or None for place in spec))


def _axes(place: Any) -> tuple[str, ...]:
    return (place,) if isinstance(place, str) else tuple(place or ())


def _spread(mesh: Mesh, shape: tuple[int, ...], spec: PartitionSpec) -> PartitionSpec:
    """Each mesh axis that a weight does not use splits it further, where that is even: first along a split side."""
    places = [_axes(place) for place in spec] + [()] * (len(shape) - len(spec))
    for axis, size in mesh.shape.items():
        if size == 1 or any(axis in place for place in places):
            continue
        for side in sorted(range(len(shape)), key=lambda side: (not places[side], -side)):
            if shape[side] % (size * math.prod(mesh.shape[used] for used in places[side])) == 0:
                places[side] += (axis,)
                break
    return PartitionSpec(*(place or None for place in places))
