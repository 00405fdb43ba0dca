"""The outer step: the replicas' progress updates the global weights, and the replicas restart from those."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from maxtext.configs.derived import syncs
from maxtext.configs.schema import Diloco
from maxtext.errors import InputError
from maxtext.inspection.collectives import SYNC_SCOPE
from maxtext.optimizers import rounding
from maxtext.trainers.diloco.state import DiLoCoTrainState, WeightLayout

Constrain = Callable[[Array, PartitionSpec], Array]  # Constrains an array's sharding on the state's mesh.
Narrow = Callable[[Array, Any], Array]  # Rounds a float32 array to a dtype.


class FragmentKind(IntEnum):
    """Which weights a sync covers. The values are the indices of the sync's branches."""

    NONE = 0
    OUTSIDE_LAYERS = 1  # Fragment 0. Without streaming, that is every weight.
    LAYERS = 2  # Any other fragment.


class PendingSync(NamedTuple):
    """The kind of fragment for each half of a sync. With None, the step's number decides that on the device."""

    merge: FragmentKind | None = None  # The global weights take in the replicas' progress.
    restart: FragmentKind | None = None  # The replicas take up the global weights.


DECIDED_ON_DEVICE = PendingSync()


class Copies(NamedTuple):
    """All the arrays that a sync reads and writes for one weight."""

    shared: Array  # The global weight.
    momentum: Array  # The outer optimizer's.
    local: Array  # The replicas' weights, as [replica, ...].


def apply_sync(
    config: Diloco, state: DiLoCoTrainState, mesh: Any, pending: PendingSync = DECIDED_ON_DEVICE
) -> DiLoCoTrainState:
    """Returns the state after whichever halves of a sync are due at its step.

    A half that the caller names in `pending` needs no conditional, whose transfers could not run beside other work.
    """

    def constrain(array: Array, spec: PartitionSpec) -> Array:
        return lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

    def pinned(copies: list[Copies]) -> list[Copies]:
        """Fixes all shardings. Otherwise the compiler gathers the global weights before the conditional, every step."""
        return [
            Copies(*map(constrain, arrays, (weight.shared, weight.spread, PartitionSpec("diloco", *weight.own))))
            for weight, arrays in zip(state.weights, copies, strict=True)
        ]

    def narrowed(weight: Array, dtype: Any) -> Array:
        if dtype == jnp.bfloat16 and config.param_update_stochastic_rounding:
            return rounding.to_bfloat16(weight, jax.random.bits(jax.random.key(state.step, impl="threefry2x32")))
        return weight.astype(dtype)

    trees = state.params, state.outer_momentum, state.inner_state.params
    copies = [Copies(*arrays) for arrays in zip(*map(jax.tree.leaves, trees), strict=True)]
    delay = config.num_communication_overlapping_steps if config.enable_streaming_diloco else 0
    with jax.named_scope(SYNC_SCOPE):
        for known, action, step in (
            (pending.merge, partial(_merge, narrowed), state.step),
            (pending.restart, _restart, state.step - delay),
        ):
            index, branches = _branches(config, step, partial(action, config, constrain), state.weights)
            pinning = [lambda x, branch=branch: pinned(branch(pinned(x))) for branch in branches]
            copies = lax.switch(index, pinning, pinned(copies)) if known is None else pinning[known](copies)
    structure = jax.tree.structure(state.params)
    shared, momentum, local = (jax.tree.unflatten(structure, leaves) for leaves in zip(*copies, strict=True))
    inner = state.inner_state.replace(params=local)
    return state.replace(params=shared, outer_momentum=momentum, inner_state=inner)  # type: ignore[attr-defined]


def _merge(narrowed: Narrow, config: Diloco, constrain: Constrain, weight: WeightLayout, copies: Copies) -> Copies:
    """Updates a global weight with Nesterov momentum, using its difference from the replicas' mean as the gradient."""
    shared, local, dtype = copies.shared.astype(jnp.float32), copies.local, config.diloco_communication_dtype
    if dtype == "float32":
        gradient = shared - constrain(local.mean(0, dtype=jnp.float32), weight.spread)
    else:
        ends = PartitionSpec("diloco", *weight.own), PartitionSpec(None, *weight.spread)
        gradient = _transfer(shared - local, dtype, constrain, *ends).mean(0)
    outer = optax.sgd(config.diloco_outer_lr, config.diloco_outer_momentum, nesterov=True)
    update, after = outer.update(gradient, optax.tree.set(outer.init(gradient), trace=copies.momentum))
    if dtype != "float32":
        update = _transfer(update, dtype, constrain, weight.spread, weight.own)
    return copies._replace(shared=narrowed(shared + update, local.dtype), momentum=optax.tree.get(after, "trace"))


def _restart(config: Diloco, constrain: Constrain, weight: WeightLayout, copies: Copies) -> Copies:
    """Sets the replicas' copies of a weight to the global one, or under streaming to a mix of the two."""
    alpha = config.communication_overlapping_alpha if config.enable_streaming_diloco else 0
    local = jnp.broadcast_to(constrain(copies.shared, weight.own), copies.local.shape)
    if alpha:
        local = (alpha * copies.local.astype(jnp.float32) + (1 - alpha) * local.astype(jnp.float32)).astype(local.dtype)
    return copies._replace(local=constrain(local, PartitionSpec("diloco", *weight.own)))


def _transfer(x: Array, dtype: str, constrain: Constrain, source: PartitionSpec, destination: PartitionSpec) -> Array:
    """Moves x between two shardings in a narrower type, and returns it in float32. In int8, each row has a scale."""

    def send(array: Array, dimensions: int | None = None) -> Array:
        """Reshards an array. The barriers keep the compiler from sending a wider type."""
        for spec in (source, destination):
            array = lax.optimization_barrier(constrain(array, PartitionSpec(*tuple(spec)[:dimensions])))
        return array

    if dtype == "bfloat16":
        return send(x.astype(jnp.bfloat16).view(jnp.uint16)).view(jnp.bfloat16).astype(jnp.float32)
    leading = jnp.atleast_1d(x).ndim - 1
    scale = jnp.maximum(jnp.abs(x).max(-1, keepdims=True) if x.ndim else jnp.abs(x), 1e-30) / 127
    return send(jnp.round(x / scale).astype(jnp.int8)) * send(scale, leading)


def _branches(
    config: Diloco, step: Array, action: Callable[[WeightLayout, Copies], Copies], weights: tuple[WeightLayout, ...]
) -> tuple[Array, list[Callable[[list[Copies]], list[Copies]]]]:
    """Returns the index of the branch that is due after `step` steps, and a branch for each `FragmentKind`."""
    interval, fragments = syncs(config)
    fragment = step // interval % fragments
    fragment_of_layer = _fragments_of_layers(config, weights)

    def outside_layers(copies: list[Copies]) -> list[Copies]:
        return [
            arrays if weight.layers and fragments > 1 else action(weight, arrays)
            for weight, arrays in zip(weights, copies, strict=True)
        ]

    def by_layer(copies: list[Copies]) -> list[Copies]:
        return [
            _on_layers(
                partial(action, weight),
                arrays,
                _layer_indices(fragment_of_layer[list(weight.layers)], fragments)[fragment],
            )
            if weight.layers
            else arrays
            for weight, arrays in zip(weights, copies, strict=True)
        ]

    branches: list[Any] = [lambda copies: copies, outside_layers]
    if fragments > 1:
        branches.append(by_layer)
    return jnp.where((step > 0) & (step % interval == 0), 1 + (fragment > 0), 0), branches


def _fragments_of_layers(config: Diloco, weights: tuple[WeightLayout, ...]) -> np.ndarray:
    """Returns the fragment of each layer. They count from 1, as fragment 0 has the weights outside the layers."""
    count, layer_fragments = max(max(weight.layers, default=-1) for weight in weights) + 1, syncs(config).fragments - 1
    if layer_fragments > count:
        raise InputError(
            f"num_diloco_fragments={layer_fragments + 1} is too many for {count} stacked layers. Lower it."
        )
    layers = np.arange(count)
    return 1 + (
        layers * layer_fragments // max(count, 1) if config.use_sequential_layers else layers % max(layer_fragments, 1)
    )


def _layer_indices(fragment_of_layer: np.ndarray, fragments: int) -> Array:
    """Returns each fragment's indices into a stacked weight, padded to one length with indices out of range."""
    layers = [np.flatnonzero(fragment_of_layer == fragment) for fragment in range(fragments)]
    most = max(map(len, layers))
    return jnp.array(
        [[*some, *range(len(fragment_of_layer), len(fragment_of_layer) + most - len(some))] for some in layers],
        jnp.int32,
    )


def _on_layers(action: Callable[[Copies], Copies], copies: Copies, layers: Array) -> Copies:
    """Applies `action` to the given layers of a stacked weight, and ignores indices that are out of range."""
    indices = layers, layers, (slice(None), layers)
    before = Copies(*(array.at[index].get(mode="clip") for array, index in zip(copies, indices, strict=True)))
    changes = zip(copies, indices, before, action(before), strict=True)
    # Unless it knows that the indices differ, XLA sorts every element to write them in a fixed order on GPUs.
    once: Any = {"mode": "drop", "unique_indices": True}
    return Copies(*(array if new is old else array.at[at].set(new, **once) for array, at, old, new in changes))
