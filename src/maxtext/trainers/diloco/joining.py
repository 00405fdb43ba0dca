"""Starts the replicas that join a run when it resumes with more than its checkpoint has."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.trainers.diloco.state import DiLoCoTrainState


def with_new_replicas(state: DiLoCoTrainState, saved: int) -> DiLoCoTrainState:
    """Gives the global weights to all replicas after the first `saved`, as a sync would. It uses up the old weights.

    A restore has made each of them a copy of a saved replica. They keep that optimizer state, since moments that
    started from zero would make their first steps too large, with no warm-up to cover them.
    """
    if state.mesh.shape["diloco"] <= saved:
        return state

    def joined(local: Array, shared: Array) -> Array:
        is_new = jnp.arange(len(local)) >= saved
        return jnp.where(is_new.reshape(-1, *[1] * shared.ndim), shared, local)

    def all_joined(local: Any, shared: Any) -> Any:
        return jax.tree.map(joined, local, shared)

    inner = state.inner_state
    shardings = jax.tree.map(lambda weight: weight.sharding, inner.params)
    params = jax.jit(all_joined, out_shardings=shardings, donate_argnums=0)(inner.params, state.params)
    return state.replace(inner_state=inner.replace(params=params))  # type: ignore[attr-defined]
