"""Tries attention over chosen tokens on the device, against a softmax over all tokens under a mask."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels.sparse_attention import sparse_attention
from maxtext.kernels.trial import SEQUENCES, Arrays, Trial, TrialJob, noise
from maxtext.layers.attention.latent_keys import LatentSpec
from maxtext.layers.sparse_attention.keys import SparseSpec
from maxtext.specs.layout import TOKENS
from maxtext.specs.sparse import gathers_entries

LENGTH = 512


def sparse_attention_trial(job: TrialJob, layer: SparseSpec, latent: LatentSpec) -> Trial:
    """Returns a trial on short sequences, which gathers or masks as the job does."""
    target, rules, shards = job.target, job.target.rules, job.layout.size(*TOKENS)
    gathers = gathers_entries(job.config.max_target_length, layer.top_k, target.tuning.platform)
    length, sequences = math.lcm(LENGTH, shards), SEQUENCES * rules.size(rules.batch)
    rank, width = latent.key_value_rank, latent.key_value_rank + latent.rope_dim
    # Each query chooses itself, and every second token or every sixteenth before it.
    stride = 16 if gathers else 2
    chosen = np.maximum(np.arange(length)[:, None] - np.arange(0, length, stride), -1).astype(np.int32)

    def operands(keys: Iterator[Array]) -> Arrays:
        query, key = (noise(next(keys), (sequences, length, heads, width)) for heads in (2 * shards, 1))
        arrays = {"query": query / width**0.5, "key": key}
        return {name: rules.place(x.astype(job.spec.dtype), rules.batch) for name, x in arrays.items()}

    def kernel(query: Array, key: Array) -> Array:
        return sparse_attention(query, key, rank, jnp.broadcast_to(chosen, (sequences, *chosen.shape)), target).output

    def reference(query: Array, key: Array) -> Array:
        distance = jnp.arange(length)[:, None, None] - jnp.arange(length)
        logits = jnp.einsum("bqhd,bkd->bqhk", query, key[:, :, 0])
        weights = jax.nn.softmax(jnp.where((distance >= 0) & (distance % stride == 0), logits, -jnp.inf))
        return jnp.einsum("bqhk,bkd->bqhd", weights, key[:, :, 0, :rank])

    name = f"sparse attention on {length} tokens, {'gathered' if gathers else 'masked'}"
    return Trial(name, "", operands, kernel, reference)
