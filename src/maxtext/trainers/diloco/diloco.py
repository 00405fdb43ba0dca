"""DiLoCo (arXiv 2311.08105) and its streaming form (arXiv 2501.18512), around any training step.

A state is anything with `step`, `params` and `replace`, such as flax's TrainState. docs/diloco.md has an example.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from maxtext.configs.schema import Diloco
from maxtext.errors import InputError
from maxtext.parallel.rules import vmap_over
from maxtext.trainers.diloco.state import DiLoCoTrainState, initial, shardings, without_replicas
from maxtext.trainers.diloco.sync import FragmentKind, PendingSync, apply_sync

PRNGKey = Array
Step = Callable[[Any, Any, PRNGKey], tuple[Any, Any]]  # It maps (state, batch, key) to (state, metrics).


def build_diloco_state(config: Diloco, make_train_state: Callable[[], Any]) -> tuple[DiLoCoTrainState, Any]:
    """Returns the state of all replicas on the mesh that the caller has entered, and the outer state's shardings."""
    mesh, inner = _entered_mesh(), make_train_state()
    asked, replicas = config.diloco_replicas, mesh.shape["diloco"]
    if asked not in (None, replicas):
        raise InputError(
            f"ici_diloco_parallelism x dcn_diloco_parallelism is {asked}, and the mesh's diloco axis has {replicas}. "
            "Make them equal."
        )
    state_shardings = shardings(config, mesh, inner)
    build = jax.jit(partial(initial, state_shardings, replicas), out_shardings=state_shardings)
    return build(jax.tree.map(partial(_on_mesh, mesh), inner)), state_shardings.outer_momentum


def build_diloco_train_step(config: Diloco, inner_step: Step, pending_sync: PendingSync | None = None) -> Step:
    """Returns a step that runs `inner_step` on every replica, and syncs the replicas when that is due.

    Its batch leads with the replica axis, and its metrics are the mean over the replicas. With `pending_sync`, it
    leaves its own merge to the next step, and makes the previous step's beside its own work. pre_train/overlap.py
    explains that.
    """

    @partial(jax.jit, inline=True)
    def on_mesh(state: DiLoCoTrainState, batch: Any, key: PRNGKey) -> tuple[DiLoCoTrainState, Any]:
        mesh = state.mesh
        explicit = AxisType.Explicit in mesh.axis_types
        if pending_sync:
            state = apply_sync(config, state, mesh, PendingSync(pending_sync.merge, FragmentKind.NONE))
        inputs = jax.tree.map(
            partial(_shard_by_replica, mesh, explicit), (batch, jax.random.split(key, mesh.shape["diloco"]))
        )
        step_all_replicas = jax.vmap(inner_step) if explicit else vmap_over("diloco", inner_step)
        inner, metrics = step_all_replicas(state.inner_state, *inputs)
        state = state.replace(step=state.step + 1, inner_state=inner)  # type: ignore[attr-defined]
        metrics = jax.tree.map(lambda values: values.mean(0), metrics)
        if not explicit:
            remaining = PendingSync(FragmentKind.NONE, pending_sync.restart) if pending_sync else PendingSync()
            return apply_sync(config, state, mesh, remaining), metrics
        sync = jax.sharding.auto_axes(lambda state: apply_sync(config, state, jax.sharding.get_abstract_mesh()))
        return sync(state, out_sharding=jax.tree.map(lambda array: jax.typeof(array).sharding.spec, state)), metrics

    def step(state: DiLoCoTrainState, batch: Any, key: PRNGKey) -> tuple[DiLoCoTrainState, Any]:
        replicas = state.mesh.shape["diloco"]
        for array in jax.tree.leaves(batch):
            if np.shape(array)[:1] != (replicas,):
                raise InputError(
                    f"The batch has an array of shape {np.shape(array)}, and ici_diloco_parallelism x "
                    f"dcn_diloco_parallelism is {replicas}. Reshape it to [{replicas}, sequences of a replica, ...]."
                )
        return on_mesh(state, *jax.tree.map(partial(_on_mesh, state.mesh), (batch, key)))

    return step


def _entered_mesh() -> Mesh:
    """Returns the caller's current mesh, which must have a diloco axis."""
    mesh = jax.sharding.get_mesh()
    try:
        if mesh.empty:  # JAX has no public way to ask for the mesh of `with mesh:`, but it places arrays on it.
            mesh = jax.lax.with_sharding_constraint(jnp.zeros(()), PartitionSpec()).sharding.mesh
    except RuntimeError as error:
        raise InputError("DiLoCo needs a mesh. Call this inside `with jax.set_mesh(mesh):`.") from error
    if "diloco" not in mesh.shape:
        raise InputError(f"DiLoCo needs a mesh with an axis named diloco. This one has {mesh.axis_names}.")
    return mesh


def _on_mesh(mesh: Mesh, array: Any) -> Any:
    """Returns an array as it is if it is traced or on the mesh, and otherwise replicates it there."""
    if isinstance(array, jax.core.Tracer) or getattr(getattr(array, "sharding", None), "mesh", None) == mesh:
        return array
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec()))


def _shard_by_replica(mesh: Mesh, explicit: bool, array: Array) -> Array:
    """Shards an array's first dimension over the replicas."""
    if explicit:
        rest = tuple(without_replicas(jax.typeof(array).sharding.spec))[1:]
        return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec("diloco", *rest)))
    free = [PartitionSpec.UNCONSTRAINED] * (array.ndim - 1)
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec("diloco", *free)))
