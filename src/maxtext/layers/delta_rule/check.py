"""Tries the delta rule's kernel on the device, against the recurrence taken a token at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels import delta_rule
from maxtext.kernels.trial import SEQUENCES, Arrays, Trial, TrialJob, noise, over_all_devices, run_recurrence
from maxtext.layers.delta_rule.keys import DeltaSpec
from maxtext.specs.kernels import Tuning
from maxtext.specs.layout import TOKENS


def delta_rule_trial(job: TrialJob, delta: DeltaSpec) -> Trial:
    rules, tuning, dtype = job.target.rules, job.tuning, job.spec.dtype
    length = min(job.config.max_target_length, 4 * max(tuning.delta_chunk, 64))
    heads, everywhere = min(delta.heads // job.layout.size(*TOKENS), 2), over_all_devices(job)

    def operands(keys: Iterator[Array]) -> Arrays:
        decays = 1 if delta.scalar_decay else delta.key_dim
        query, key, value, decay, beta = (
            rules.place(noise(next(keys), (SEQUENCES * rules.mesh.size, length, heads, dim)), *everywhere)
            for dim in (delta.key_dim, delta.key_dim, delta.value_dim, decays, 1)
        )
        query, key = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (query, key))
        return {
            "query": (query * delta.key_dim**-0.5).astype(dtype),
            "key": key.astype(dtype),
            "value": value.astype(dtype),
            # Some channels, or heads, remember across chunks, and some forget within a token.
            "log_decay": -jnp.geomspace(1e-3, 16, heads if decays == 1 else decays).reshape(-1, decays)
            * jax.nn.softplus(decay),
            "beta": delta.beta_limit * jax.nn.sigmoid(beta),
        }

    def mixed(chosen: Tuning, query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> Array:
        return run_recurrence(job, delta_rule.delta_rule, chosen, query, key, value, log_decay, beta)

    plain = replace(tuning, delta_chunk=1, delta_kernel="chunked")
    size = f"{'gdn' if delta.scalar_decay else 'kda'}_chunk_size"
    avoid = {"tokamax": "use_tokamax_kda=false", "mosaic": f"{size}=128", "chunked": f"{size}=1"}[tuning.delta_kernel]
    return Trial(f"{tuning.delta_kernel} delta rule", avoid, operands, partial(mixed, tuning), partial(mixed, plain))
