"""Shards a recurrence over the tokens, such as the delta rule or Mamba-2, by sequence and by head."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from maxtext.models.context import Context
from maxtext.parallel.context import on_whole_sequences


def by_heads(
    kernel: Callable[..., Array], context: Context, query: Array, key: Array, value: Array, *others: Array
) -> Array:
    """Calls `kernel(query, key, value, *others, segments=...)` on each device, with whole sequences of some heads.

    Arrays are [sequence, token, head, dim]. Queries and keys can have fewer heads than the rest.
    """
    rules = context.target.rules
    # Where devices outnumber the heads of keys, several hold each.
    ways = rules.size(rules.tensor + rules.axes("context"))
    if (copies := ways // math.gcd(ways, key.shape[2])) > 1:
        query, key = (jnp.repeat(each, copies, axis=2) for each in (query, key))
    arrays = query, key, value, *others

    def mix(segments: Array | None, *arrays: Array) -> Array:
        return kernel(*arrays, segments=segments).astype(value.dtype)

    def on_device(segments: Array | None, *arrays: Array) -> Array:
        if context.target.tuning.context:
            return on_whole_sequences(partial(mix, segments), *arrays)
        return mix(segments, *arrays)

    sharded = rules.shard_map(on_device, [PartitionSpec(rules.batch), *[rules.wide] * len(arrays)], rules.wide)
    return checkpoint_name(sharded(context.segments, *arrays), "context")


def continued(from_state: Callable[..., tuple[Array, Array]], context: Context, *arrays: Array) -> Array:
    """Runs `from_state(state, *arrays)` during generation, from the cache's entry `state`, which it replaces.

    The arrays are zeroed on padding, which then neither decays the state nor adds to it.
    """
    assert context.cache is not None
    real = (jnp.where(context.real[:, :, None, None], each, 0) for each in arrays)
    context.cache["state"], output = from_state(context.cache["state"], *real)
    return output
