"""Attention over the entries that each query has chosen, a block of queries at a time.

No array has both a whole sequence's queries and all of its entries, in the forward pass or the backward pass.
`query_blocks.py` defines entries, `chosen` and `Visible`.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from maxtext.kernels.blocked_attention import MASKED
from maxtext.kernels.query_blocks import Visible, as_mask, by_query_blocks, dividing, gathered
from maxtext.kernels.target import Target
from maxtext.parallel.rules import Rules
from maxtext.specs.sparse import gathers_entries


class Attended(NamedTuple):
    output: Array  # [sequence, token, head, value dim]
    # [sequence, token, count]: each chosen entry's probability, summed over the heads. It has no gradient, and is the
    # target of the indexer's loss. It is None where the queries were given ranges.
    probabilities: Array | None


def sparse_attention(
    query: Array, key: Array, value: Array | int, seen: Array | Visible, target: Target, sinks: Array | None = None
) -> Attended:
    """Computes attention of scaled queries [sequence, token, head, dim] over the entries that each one sees.

    `key` and `value` are [sequence, entry, kv head, dim]. If `value` is a number, the values are that many leading
    elements of the keys, which are then gathered only once. `seen` holds the chosen entries, or ranges of entries, for
    which every logit is computed and then masked. `sinks` [head] adds a logit with no value to each softmax. A query
    that sees nothing gets zeros.
    """
    rules, entries, dtype = target.rules, key.shape[1], query.dtype
    gathers = not isinstance(seen, Visible) and gathers_entries(entries, seen.shape[2], target.tuning.platform)
    wide = dividing(rules, rules.wide, query.shape)
    width = key.shape[3]
    values = slice(0, value) if isinstance(value, int) else slice(width, None)
    table = key if isinstance(value, int) else jnp.concatenate([key, value], axis=3)
    table, table_spec = for_head_shards(table, wide, rules)

    def per_device(query: Array, table: Array, seen: Array | Visible, sinks: Array | None) -> Attended:
        table = table.astype(jnp.float32)  # The blocks add up its gradient in this type.

        def over_chosen(query: Array, chosen: Array) -> Attended:
            rows = gathered(table, chosen, dtype, rules)
            weights = attention_weights(query, rows[..., :width], chosen >= 0, sinks)
            output = jnp.einsum("bqhgk,bqkhd->bqhgd", weights.astype(dtype), rows[..., values])
            return Attended(jax.lax.collapse(output, 2, 4), jax.lax.stop_gradient(weights).sum((2, 3)))

        def over_all(query: Array, seen: Array | Visible) -> Attended:
            rows = table.astype(dtype)
            weights = attention_weights(query, rows[..., :width], as_mask(seen, entries), sinks)
            output = jnp.einsum("bqhgk,bkhd->bqhgd", weights.astype(dtype), rows[..., values])
            if isinstance(seen, Visible):
                return Attended(jax.lax.collapse(output, 2, 4), None)
            summed = jnp.take_along_axis(jax.lax.stop_gradient(weights).sum((2, 3)), seen.clip(min=0), axis=2)
            return Attended(jax.lax.collapse(output, 2, 4), jnp.where(seen < 0, 0, summed))

        if gathers and not isinstance(seen, Visible):
            elements = seen.shape[2] * max(query.shape[2], math.prod(table.shape[2:]))
            result = by_query_blocks(over_chosen, (query, seen), elements, target)
        else:
            result = by_query_blocks(over_all, (query, seen), entries * query.shape[2], target)
        return result._replace(probabilities=over_head_shards(result.probabilities, wide, rules))

    tokens = PartitionSpec(*wide[:2])
    specs = [wide, table_spec, tokens, PartitionSpec(wide[2])]
    result = rules.shard_map(per_device, specs, Attended(wide, tokens))(query, table, seen, sinks)  # type: ignore[arg-type]
    return jax.tree.map(lambda x: checkpoint_name(x, "context"), result)


def attention_weights(query: Array, key: Array, mask: Array, sinks: Array | None) -> Array:
    """Returns the softmax [sequence, token, kv head, group, entry] in float32, under mask [sequence, token, entry].

    `key` is [sequence, entry, kv head, dim], or [sequence, token, entry, kv head, dim] if each query has its own.
    """
    grouped = query.reshape(*query.shape[:2], key.shape[-2], -1, key.shape[-1])
    equation = "bqhgd,bqkhd->bqhgk" if key.ndim == 5 else "bqhgd,bkhd->bqhgk"
    mask = mask[:, :, None, None]
    logits = jnp.where(mask, jnp.einsum(equation, grouped, key, preferred_element_type=jnp.float32), MASKED)
    sink = MASKED if sinks is None else sinks.reshape(*grouped.shape[2:4], 1)
    shift = jax.lax.stop_gradient(jnp.maximum(logits.max(-1, keepdims=True), sink))
    weights = jnp.where(mask, jnp.exp(logits - shift), 0)
    return weights / (weights.sum(-1, keepdims=True) + jnp.exp(sink - shift))


def for_head_shards(key: Array, wide: PartitionSpec, rules: Rules) -> tuple[Array, PartitionSpec]:
    """Returns keys [sequence, entry, kv head, dim] with a sharding that gives each device those of its query heads."""
    if key.shape[2] == 1 or not wide[2]:
        return key, PartitionSpec(wide[0])
    shards = rules.size(rules.tensor)
    return jnp.repeat(key, shards // math.gcd(shards, key.shape[2]), axis=2), PartitionSpec(wide[0], None, wide[2])


def over_head_shards(x: Array | None, wide: PartitionSpec, rules: Rules) -> Array | None:
    """Adds up x over the devices among which the sharding `wide` divides the heads, inside a shard_map."""
    return jax.lax.psum(x, rules.tensor) if x is not None and wide[2] and rules.size(rules.tensor) > 1 else x
