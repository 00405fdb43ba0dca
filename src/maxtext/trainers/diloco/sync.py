"""The outer step: the replicas' progress moves the global weights, and the replicas start again from those."""

from collections.abc import Callable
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
from maxtext.trainers.diloco.state import DiLoCoTrainState, Weight

Place = Callable[[Array, PartitionSpec], Array]
NOTHING, TABLES, LAYERS = range(3)  # No fragment, fragment 0, and any other.


class PendingSync(NamedTuple):
    """The kind of fragment for each half of a sync. None: the step's number decides, on the device."""

    merge: int | None = None  # The global weights take in the replicas' progress.
    restart: int | None = None  # The replicas take up the global weights.


WHATEVER = PendingSync()


class Copies(NamedTuple):
    """Of one weight."""

    shared: Array
    momentum: Array
    local: Array  # [replica, ...]


def synced(config: Diloco, state: DiLoCoTrainState, mesh: Any, due: PendingSync = WHATEVER) -> DiLoCoTrainState:
    """The state after whatever is due at its step.

    What the caller knows to be `due` needs no conditional, whose transfers could not run beside other work.
    """

    def place(array: Array, spec: PartitionSpec) -> Array:
        return lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

    def pinned(copies: list[Copies]) -> list[Copies]:
        """Left free, the compiler would gather the global weights before the conditional, on every step."""
        return [
            Copies(*map(place, each, (weight.shared, weight.spread, PartitionSpec("diloco", *weight.own))))
            for weight, each in zip(state.weights, copies, strict=True)
        ]

    trees = state.params, state.outer_momentum, state.inner_state.params
    copies = [Copies(*arrays) for arrays in zip(*map(jax.tree.leaves, trees), strict=True)]
    delay = config.num_communication_overlapping_steps if config.enable_streaming_diloco else 0
    with jax.named_scope(SYNC_SCOPE):
        for known, action, step in ((due.merge, _merge, state.step), (due.restart, _restart, state.step - delay)):
            index, branches = _choice(config, step, partial(action, config, place), state.weights)
            pinning = [lambda x, run=run: pinned(run(pinned(x))) for run in branches]
            copies = lax.switch(index, pinning, pinned(copies)) if known is None else pinning[known](copies)
    structure = jax.tree.structure(state.params)
    shared, momentum, local = (jax.tree.unflatten(structure, leaves) for leaves in zip(*copies, strict=True))
    inner = state.inner_state.replace(params=local)
    return state.replace(params=shared, outer_momentum=momentum, inner_state=inner)  # type: ignore[attr-defined]


def _merge(config: Diloco, place: Place, weight: Weight, copies: Copies) -> Copies:
    shared, local, dtype = copies.shared.astype(jnp.float32), copies.local, config.diloco_communication_dtype
    if dtype == "float32":
        gradient = shared - place(local.mean(0, dtype=jnp.float32), weight.spread)
    else:
        ends = PartitionSpec("diloco", *weight.own), PartitionSpec(None, *weight.spread)
        gradient = _sent(shared - local, dtype, place, *ends).mean(0)
    outer = optax.sgd(config.diloco_outer_lr, config.diloco_outer_momentum, nesterov=True)
    update, after = outer.update(gradient, optax.tree.set(outer.init(gradient), trace=copies.momentum))
    if dtype != "float32":
        update = _sent(update, dtype, place, weight.spread, weight.own)
    return copies._replace(shared=(shared + update).astype(local.dtype), momentum=optax.tree.get(after, "trace"))


def _restart(config: Diloco, place: Place, weight: Weight, copies: Copies) -> Copies:
    alpha = config.communication_overlapping_alpha if config.enable_streaming_diloco else 0
    local = jnp.broadcast_to(place(copies.shared, weight.own), copies.local.shape)
    if alpha:
        local = (alpha * copies.local.astype(jnp.float32) + (1 - alpha) * local.astype(jnp.float32)).astype(local.dtype)
    return copies._replace(local=place(local, PartitionSpec("diloco", *weight.own)))


def _sent(x: Array, dtype: str, place: Place, source: PartitionSpec, destination: PartitionSpec) -> Array:
    """x as it arrives, after it is rounded for the way. In int8, each row has a scale."""

    def moved(array: Array, whole: int | None = None) -> Array:
        """The barriers keep the compiler from sending a wider type."""
        for spec in (source, destination):
            array = lax.optimization_barrier(place(array, PartitionSpec(*tuple(spec)[:whole])))
        return array

    if dtype == "bfloat16":
        return moved(x.astype(jnp.bfloat16).view(jnp.uint16)).view(jnp.bfloat16).astype(jnp.float32)
    rows = jnp.atleast_1d(x).ndim - 1
    scale = jnp.maximum(jnp.abs(x).max(-1, keepdims=True) if x.ndim else jnp.abs(x), 1e-30) / 127
    return moved(jnp.round(x / scale).astype(jnp.int8)) * moved(scale, rows)


def _choice(
    config: Diloco, step: Array, action: Callable[[Weight, Copies], Copies], weights: tuple[Weight, ...]
) -> tuple[Array, list[Callable[[list[Copies]], list[Copies]]]]:
    """Which branch is due after this many steps: nothing, or `action` on the fragment whose turn it is."""
    interval, fragments = syncs(config)
    fragment = step // interval % fragments
    homes = _fragments_of_layers(config, weights)

    def whole(copies: list[Copies]) -> list[Copies]:
        return [
            each if weight.layers and fragments > 1 else action(weight, each)
            for weight, each in zip(weights, copies, strict=True)
        ]

    def by_layer(copies: list[Copies]) -> list[Copies]:
        return [
            _on_rows(partial(action, weight), each, _rows(homes[list(weight.layers)], fragments)[fragment])
            if weight.layers
            else each
            for weight, each in zip(weights, copies, strict=True)
        ]

    branches: list[Any] = [lambda copies: copies, whole, *([by_layer] if fragments > 1 else [])]
    return jnp.where((step > 0) & (step % interval == 0), 1 + (fragment > 0), 0), branches


def _fragments_of_layers(config: Diloco, weights: tuple[Weight, ...]) -> np.ndarray:
    """Fragment 0 is for the weights outside the layers."""
    count, shares = max(max(weight.layers, default=-1) for weight in weights) + 1, syncs(config).fragments - 1
    if shares > count:
        raise InputError(f"num_diloco_fragments={shares + 1} is too many for {count} stacked layers. Lower it.")
    layers = np.arange(count)
    return 1 + (layers * shares // max(count, 1) if config.use_sequential_layers else layers % max(shares, 1))


def _rows(homes: np.ndarray, fragments: int) -> Array:
    """For each fragment, its rows of a stack, and then numbers out of range up to a common length."""
    rows = [np.flatnonzero(homes == fragment) for fragment in range(fragments)]
    most = max(map(len, rows))
    return jnp.array([[*some, *range(len(homes), len(homes) + most - len(some))] for some in rows], jnp.int32)


def _on_rows(action: Callable[[Copies], Copies], copies: Copies, rows: Array) -> Copies:
    indices = rows, rows, (slice(None), rows)
    before = Copies(*(array.at[index].get(mode="clip") for array, index in zip(copies, indices, strict=True)))
    changes = zip(copies, indices, before, action(before), strict=True)
    # Unless it knows that the rows differ, XLA sorts every element to write them in a fixed order on GPUs.
    once: Any = {"mode": "drop", "unique_indices": True}
    return Copies(*(array if new is old else array.at[at].set(new, **once) for array, at, old, new in changes))
