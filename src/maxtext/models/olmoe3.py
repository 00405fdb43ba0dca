"""OLMoE3's EMO routing, which confines each document to a pool of the experts that it prefers."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.segment_sum import on_gpus, segment_sum
from maxtext.layers.moe.keys import PoolSpec
from maxtext.models.context import Context

_EVALUATING = jax.make_user_context(False)  # Part of jit's cache key, so a step is traced again when it changes.


def emo_eval_pools() -> AbstractContextManager[Any]:
    """Returns a context manager in which a traced step uses the fixed evaluation pool, and draws no pool sizes."""
    return _EVALUATING(True)


def in_pool(scores: Array, pools: PoolSpec, keys: Array | None, context: Context) -> Array:
    """Returns whether each expert is in the pool of each token's document, as [sequence, token, expert]."""
    training = keys is not None and not _EVALUATING.value
    low, high = (pools.smallest, pools.largest) if training else (pools.evaluation, pools.evaluation)
    length, experts = scores.shape[1:]
    if low == experts:
        return jnp.ones(scores.shape, bool)

    sum_by_document: Any = segment_sum if on_gpus(context.target.rules) else jax.ops.segment_sum

    def one_sequence(scores: Array, documents: Array, key: Array | None) -> Array:
        totals = sum_by_document(scores, documents, length + 1)
        sizes = jnp.full(length + 1, low) if key is None else jax.random.randint(key, (length + 1,), low, high + 1)
        last = jnp.take_along_axis(jnp.argsort(-totals, axis=1, stable=True), sizes[:, None] - 1, axis=1)
        least = jnp.take_along_axis(totals, last, axis=1)
        return ((totals > least) | ((totals == least) & (jnp.arange(experts) <= last)))[documents]

    real_scores = jax.lax.stop_gradient(jnp.where(context.real[..., None], scores, 0))
    sequences = real_scores, _documents(pools, context), keys if low < high else None
    return context.target.rules.per_device(jax.vmap(one_sequence))(*sequences)


def _documents(pools: PoolSpec, context: Context) -> Array:
    """Returns the number of each token's document: its segment if the sequence is packed, else cut at EOS."""
    if context.segments is not None:
        return context.segments
    if pools.eos is None:
        return jnp.zeros_like(context.tokens)
    eos = context.tokens == pools.eos
    return eos.at[:, 0].set(False).cumsum(1) if pools.eos_opens else eos.cumsum(1) - eos
