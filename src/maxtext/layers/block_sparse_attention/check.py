"""Tries attention on chosen blocks on the device, against a softmax over all tokens under a mask."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.sparse_attention import sparse_attention
from maxtext.kernels.trial import SEQUENCES, Arrays, Trial, TrialJob, noise
from maxtext.layers.block_sparse_attention.blocks import of_sequences
from maxtext.layers.indexer.keys import IndexedSpec
from maxtext.specs.layout import TOKENS
from maxtext.specs.sparse import gathers_entries

LENGTH, BLOCK_SIZE, GROUP = 512, 4, 2


def block_attention_trial(job: TrialJob, layer: IndexedSpec, head_dim: int) -> Trial:
    """Returns a trial on short sequences, which gathers or masks as the job does."""
    target, rules, shards = job.target, job.target.rules, job.layout.size(*TOKENS)
    gathers = gathers_entries(job.config.max_target_length, layer.most_seen, target.tuning.platform)
    length, sequences = math.lcm(LENGTH, shards), SEQUENCES * rules.size(rules.batch)
    stride = 16 if gathers else 2  # Each query chooses its latest whole block, and those at this stride before it.

    def operands(keys: Iterator[Array]) -> Arrays:
        query, key, value = (noise(next(keys), (sequences, length, n * shards, head_dim)) for n in (GROUP, 1, 1))
        arrays = {"query": query / head_dim**0.5, "key": key, "value": value}
        return {name: rules.place(x.astype(job.spec.dtype), *rules.wide) for name, x in arrays.items()}

    def kernel(query: Array, key: Array, value: Array) -> Array:
        blocks = of_sequences(jnp.broadcast_to(jnp.arange(length), (sequences, length)), BLOCK_SIZE)
        chosen = jnp.maximum(blocks.visible.end - 1 - jnp.arange(0, length // BLOCK_SIZE, stride), -1)
        return sparse_attention(query, key, value, blocks.tokens_of(chosen), target).output

    def reference(query: Array, key: Array, value: Array) -> Array:
        queries, tokens = jnp.arange(length)[:, None, None], jnp.arange(length)
        blocks_back = (queries + 1) // BLOCK_SIZE - 1 - tokens // BLOCK_SIZE
        seen = (tokens <= queries) & ((blocks_back < 0) | (blocks_back % stride == 0))
        logits = jnp.einsum("bqhd,bkhd->bqhk", query, key.repeat(GROUP, 2))
        return jnp.einsum("bqhk,bkhd->bqhd", jax.nn.softmax(jnp.where(seen, logits, -jnp.inf)), value.repeat(GROUP, 2))

    name = f"attention on chosen blocks of {length} tokens, {'gathered' if gathers else 'masked'}"
    return Trial(name, "", operands, kernel, reference)
