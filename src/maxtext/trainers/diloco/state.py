"""The state of all replicas and of the outer optimizer, and its shardings."""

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
class WeightLayout:
    """The shardings and the layers of one weight, as a sync needs them."""

    own: PartitionSpec  # Its sharding within a replica.
    spread: PartitionSpec  # Its sharding when it is split over all devices.
    shared: PartitionSpec  # The sharding of the global weight.
    layers: tuple[int, ...]  # The layers that it stacks, if any.


@struct.dataclass
class DiLoCoTrainState:
    """The global weights, the outer optimizer's momentum, and every replica's own training state."""

    step: Array
    params: Any  # The global weights.
    inner_state: Any  # The replicas' states, stacked.
    outer_momentum: Any
    mesh: Mesh = struct.field(pytree_node=False)
    weights: tuple[WeightLayout, ...] = struct.field(pytree_node=False)  # One for each leaf of `params`.


def shardings(
    config: Diloco, mesh: Mesh, inner: Any, layers: Mapping[str, tuple[int, ...]] | None = None
) -> DiLoCoTrainState:
    """Returns the shardings of the DiLoCo state, given one replica's state or its shapes as `inner`.

    `layers` lists the layers of each stacked weight, by name. Without it, a weight with "layers" in its name is taken
    to stack them on its first axis.
    """

    def own(array: Any) -> NamedSharding:
        sharding = getattr(array, "sharding", None)
        if not isinstance(sharding, NamedSharding):
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(mesh, without_replicas(sharding.spec), memory_kind=sharding.memory_kind)

    def describe(path: Any, array: Any) -> WeightLayout:
        name, spec = jax.tree_util.keystr(path, simple=True, separator="."), own(array).spec
        guessed = tuple(range(array.shape[0])) if "layers" in name and array.shape else ()
        spread = _spread(mesh, array.shape, spec)
        # A replica can round its difference from the global weights only if it has them.
        shared = spread if config.diloco_communication_dtype == "float32" else spec
        return WeightLayout(spec, spread, shared, guessed if layers is None else layers.get(name, ()))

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
    """Returns a state in which every replica equals `inner`. `like` supplies the mesh and the weights' layouts."""
    return DiLoCoTrainState(
        step=jnp.asarray(inner.step, jnp.int32),
        params=inner.params,
        inner_state=jax.tree.map(lambda array: jnp.broadcast_to(array, (replicas, *jnp.shape(array))), inner),
        outer_momentum=jax.tree.map(lambda weight: jnp.zeros(weight.shape), inner.params),
        mesh=like.mesh,
        weights=like.weights,
    )


def without_replicas(spec: PartitionSpec) -> PartitionSpec:
    """Returns a partition spec without the diloco axis."""
    return PartitionSpec(*(tuple(axis for axis in _axes(entry) if axis != "diloco") or None for entry in spec))


def _axes(entry: Any) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _spread(mesh: Mesh, shape: tuple[int, ...], spec: PartitionSpec) -> PartitionSpec:
    """Splits a weight over each mesh axis that it does not use, where that divides, preferring split dimensions."""
    entries = [_axes(entry) for entry in spec] + [()] * (len(shape) - len(spec))
    for axis, size in mesh.shape.items():
        if size == 1 or any(axis in entry for entry in entries):
            continue
        for dimension in sorted(range(len(shape)), key=lambda dimension: (not entries[dimension], -dimension)):
            if shape[dimension] % (size * math.prod(mesh.shape[used] for used in entries[dimension])) == 0:
                entries[dimension] += (axis,)
                break
    return PartitionSpec(*(entry or None for entry in entries))
