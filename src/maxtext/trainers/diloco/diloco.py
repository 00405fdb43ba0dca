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
from maxtext.parallel.rules import each
from maxtext.trainers.diloco.state import DiLoCoTrainState, initial, shardings, without_replicas
from maxtext.trainers.diloco.sync import NOTHING, PendingSync, synced

PRNGKey = Array
Step = Callable[[Any, Any, PRNGKey], tuple[Any, Any]]  # (state, batch, key) to (state, metrics).


def build_diloco_state(config: Diloco, make_train_state: Callable[[], Any]) -> tuple[DiLoCoTrainState, Any]:
    """The state of all replicas, on the mesh that the caller has entered, and the shardings of its outer state."""
    mesh, inner = _entered_mesh(), make_train_state()
    asked, replicas = config.ici_diloco_parallelism * config.dcn_diloco_parallelism, mesh.shape["diloco"]
    if asked > 0 and asked != replicas:
        raise InputError(
            f"ici_diloco_parallelism x dcn_diloco_parallelism is {asked}, and the mesh's diloco axis has {replicas}. "
            "Make them equal."
        )
    places = shardings(config, mesh, inner)
    build = jax.jit(partial(initial, places, replicas), out_shardings=places)
    return build(jax.tree.map(partial(_on_mesh, mesh), inner)), places.outer_momentum


def build_diloco_train_step(config: Diloco, inner_step: Step, pending_sync: PendingSync | None = None) -> Step:
    """The step's batch leads with the replica axis, and its metrics are the mean over the replicas.

    With `pending_sync`, it leaves its own merge to the next step, and makes that of the last beside its own work.
    pre_train/overlap.py explains that.
    """

    @partial(jax.jit, inline=True)
    def on_mesh(state: DiLoCoTrainState, batch: Any, key: PRNGKey) -> tuple[DiLoCoTrainState, Any]:
        mesh = state.mesh
        explicit = AxisType.Explicit in mesh.axis_types
        state = synced(config, state, mesh, PendingSync(pending_sync.merge, NOTHING)) if pending_sync else state
        inputs = jax.tree.map(
            partial(_by_replica, mesh, explicit), (batch, jax.random.split(key, mesh.shape["diloco"]))
        )
        inner, metrics = (jax.vmap(inner_step) if explicit else each("diloco", inner_step))(state.inner_state, *inputs)
        state = state.replace(step=state.step + 1, inner_state=inner)  # type: ignore[attr-defined]
        metrics = jax.tree.map(lambda values: values.mean(0), metrics)
        if not explicit:
            return synced(
                config, state, mesh, PendingSync(NOTHING, pending_sync.restart) if pending_sync else PendingSync()
            ), metrics
        sync = jax.sharding.auto_axes(lambda state: synced(config, state, jax.sharding.get_abstract_mesh()))
        return sync(state, out_sharding=jax.tree.map(lambda array: jax.typeof(array).sharding.spec, state)), metrics

    def step(state: DiLoCoTrainState, batch: Any, key: PRNGKey) -> tuple[DiLoCoTrainState, Any]:
        replicas = state.mesh.shape["diloco"]
        for array in jax.tree.leaves(batch):
            if np.shape(array)[:1] != (replicas,):
                raise InputError(
                    f"The batch has an array of shape {np.shape(array)}, and ici_diloco_parallelism x "
                    f"dcn_diloco_parallelism is {replicas}. Reshape it to [{replicas}, rows of a replica, ...]."
                )
        return on_mesh(state, *jax.tree.map(partial(_on_mesh, state.mesh), (batch, key)))

    return step


def _entered_mesh() -> Mesh:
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
    if isinstance(array, jax.core.Tracer) or getattr(getattr(array, "sharding", None), "mesh", None) == mesh:
        return array
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec()))


def _by_replica(mesh: Mesh, explicit: bool, array: Array) -> Array:
    if explicit:
        rest = tuple(without_replicas(jax.typeof(array).sharding.spec))[1:]
        return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec("diloco", *rest)))
    free = [PartitionSpec.UNCONSTRAINED] * (array.ndim - 1)
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec("diloco", *free)))
