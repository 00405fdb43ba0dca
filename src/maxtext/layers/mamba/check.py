"""Tries Mamba-2's chunked form on the device, against the recurrence taken a token at a time."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels import state_space
from maxtext.kernels.trial import SEQUENCES, Arrays, Trial, TrialJob, noise, over_all_devices, run_recurrence
from maxtext.layers.mamba.kernels import chunk_size
from maxtext.layers.mamba.keys import MambaSpec

HEADS, GROUPS, CHUNKS = 4, 2, 4


def state_space_trial(job: TrialJob, mamba: MambaSpec) -> Trial:
    rules, chunk, dtype = job.target.rules, chunk_size(job.tuning), job.spec.dtype
    length = min(job.config.max_target_length, CHUNKS * max(chunk, 64))
    everywhere = over_all_devices(job)

    def operands(keys: Iterator[Array]) -> Arrays:
        query, key, value, steps = (
            rules.place(noise(next(keys), (SEQUENCES * rules.mesh.size, length, *shape)), *everywhere)
            for shape in ((GROUPS, mamba.state_dim), (GROUPS, mamba.state_dim), (HEADS, mamba.head_dim), (HEADS, 1))
        )
        return {
            "query": (query * mamba.state_dim**-0.5).astype(dtype),
            "key": key.astype(dtype),
            "value": value.astype(dtype),
            # Some heads remember across chunks, and some forget within a token.
            "log_decay": -jnp.geomspace(1e-3, 16, HEADS)[:, None] * jax.nn.softplus(steps),
        }

    def mixed(size: int, query: Array, key: Array, value: Array, log_decay: Array) -> Array:
        return run_recurrence(job, state_space.state_space, size, query, key, value, log_decay)

    return Trial("chunked Mamba-2", "mamba_chunk_size=1", operands, partial(mixed, chunk), partial(mixed, 1))
