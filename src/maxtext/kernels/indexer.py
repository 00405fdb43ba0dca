"""The lightning indexer of DeepSeek V3.2: its choice of entries for each query, and the loss that trains it.

Everything runs a block of queries at a time, so no array has both a whole sequence's queries and all of its entries.
`query_blocks.py` defines entries, `chosen`, `Visible` and `causal`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from maxtext.kernels.blocked_attention import MASKED
from maxtext.kernels.chosen_rows import gatherer
from maxtext.kernels.query_blocks import Visible, against_all_entries, as_mask, by_query_blocks, dividing, spread
from maxtext.kernels.sparse_attention import for_head_shards, over_head_shards, summed_probabilities
from maxtext.kernels.target import Target
from maxtext.specs.remat import ROUTES
from maxtext.specs.sparse import gathers_entries


class Indexer(NamedTuple):
    """An indexer's operands. An entry's score is the sum over the heads of weight * ReLU(query . key).

    Compute them from inputs with no gradient, so that the indexer's loss trains only the indexer.
    """

    query: Array  # [sequence, token, head, dim]
    key: Array  # [sequence, entry, dim]
    weights: Array  # [sequence, token, head] in float32, with any constant scale folded in.


def choose(indexer: Indexer, visible: Visible, count: int, target: Target, causal: bool = False) -> Array:
    """Returns each query's `count` visible entries of highest score, as int32 [sequence, token, count].

    Of equal scores the earlier entry wins. A query that sees fewer entries has -1 in the other places. Every remat
    policy keeps the result, so the backward pass does not score the entries again.
    """
    entries, tokens = indexer.key.shape[1], dividing(target.rules, target.rules.stream, indexer.query.shape)

    def per_device(indexer: Indexer, visible: Visible) -> Array:
        def block(needed: int, query: Array, weights: Array, visible: Visible) -> Array:
            mask = as_mask(visible, needed)
            if needed <= count:
                everything = jnp.where(mask, jnp.arange(needed), -1)
                return jnp.pad(everything, [(0, 0), (0, 0), (0, count - needed)], constant_values=-1)
            scores = _scores(query, indexer.key[:, :needed], weights)
            scores = jnp.where(scores == 0, 0, scores)  # Otherwise 0 would rank above -0.
            best, numbers = jax.lax.top_k(jnp.where(mask, scores, -jnp.inf), count)
            return jnp.where(best == -jnp.inf, -1, numbers)

        per_query = indexer.query, indexer.weights, visible
        return against_all_entries(block, per_query, entries, indexer.query.shape[2], target, causal)

    sharded = target.rules.shard_map(per_device, [_specs(tokens), tokens], tokens)
    return checkpoint_name(sharded(jax.lax.stop_gradient(indexer), visible), ROUTES)


def sparse_loss(indexer: Indexer, chosen: Array, probabilities: Array, target: Target, causal: bool = False) -> Array:
    """Returns the loss of the sparse stage as [sequence, token]: KL(attention, indexer) over the chosen entries.

    `probabilities` [sequence, token, count] is the attention that each chosen entry got, summed over the heads. It is
    normalized here, so it may be a part of what `sparse_attention` returned, or sums over the tokens of each entry.
    """
    rules, entries, dtype = target.rules, indexer.key.shape[1], indexer.query.dtype
    tokens = dividing(rules, rules.stream, chosen.shape)

    def per_device(indexer: Indexer, chosen: Array, probabilities: Array) -> Array:
        key, gather = indexer.key.astype(jnp.float32), gatherer(indexer.key, rules)
        heads, dim = indexer.query.shape[2:]

        def over_chosen(query: Array, weights: Array, chosen: Array, probabilities: Array) -> Array:
            return _divergence(probabilities, _scores(query, gather(chosen), weights), chosen >= 0)

        def over_all(needed: int, query: Array, weights: Array, chosen: Array, probabilities: Array) -> Array:
            scores = _scores(query, key[:, :needed].astype(dtype), weights)
            return _divergence(spread(probabilities, chosen, needed), scores, as_mask(chosen, needed))

        per_query = indexer.query, indexer.weights, chosen, probabilities
        if gathers_entries(entries, chosen.shape[2], target.tuning.platform):
            return by_query_blocks(over_chosen, per_query, chosen.shape[2] * max(heads, dim), target)
        return against_all_entries(over_all, per_query, entries, heads, target, causal)

    sharded = rules.shard_map(per_device, [_specs(tokens), tokens, tokens], tokens)
    return sharded(indexer, chosen, jax.lax.stop_gradient(probabilities))


def dense_loss(
    indexer: Indexer,
    visible: Visible,
    query: Array,
    key: Array,
    target: Target,
    attended: Visible | None = None,
    members: Array | None = None,
    sinks: Array | None = None,
    causal: bool = False,
) -> Array:
    """Returns the loss of the dense warm-up as [sequence, token]: KL(attention, indexer) over all visible entries.

    `query`, `key` and `sinks` are attention's, as `sparse_attention` takes them, and get no gradient. Where attention
    has other entries than the indexer, `attended` gives the ranges that it sees, and `members` [sequence, indexer's
    entry, member] lists those of attention's entries whose probabilities add up to the target of each of the indexer's.
    """
    rules, dtype = target.rules, indexer.query.dtype
    wide = dividing(rules, rules.wide, query.shape)
    key, key_spec = for_head_shards(key, wide, rules)

    def per_device(
        indexer: Indexer,
        visible: Visible,
        attended: Visible,
        query: Array,
        key: Array,
        members: Array | None,
        sinks: Array | None,
    ) -> Array:
        own_key = indexer.key.astype(jnp.float32)  # The blocks add up its gradient in this type.

        def block(needed: int, own: Array, weights: Array, visible: Visible, attended: Visible, query: Array) -> Array:
            summed = summed_probabilities(query, key[:, :needed], as_mask(attended, needed), sinks)
            if members is not None:
                summed = jax.vmap(lambda rows, members: rows.at[:, members].get(mode="clip").sum(2))(summed, members)
            scores = _scores(own, own_key[:, : summed.shape[2]].astype(dtype), weights)
            over_all_heads = over_head_shards(summed, wide, rules)
            assert over_all_heads is not None
            return _divergence(over_all_heads, scores, as_mask(visible, summed.shape[2]))

        per_query = indexer.query, indexer.weights, visible, attended, query
        heads = max(query.shape[2], indexer.query.shape[2])
        return against_all_entries(block, per_query, key.shape[1], heads, target, causal)

    tokens = PartitionSpec(*wide[:2])
    specs = [_specs(tokens), tokens, tokens, wide, key_spec, PartitionSpec(wide[0]), PartitionSpec(wide[2])]
    query, key, sinks = jax.lax.stop_gradient((query, key, sinks))
    return rules.shard_map(per_device, specs, tokens)(indexer, visible, attended or visible, query, key, members, sinks)


def _specs(tokens: PartitionSpec) -> Indexer:
    """Returns the sharding of an indexer's operands, in which each device has all keys of its sequences."""
    return Indexer(tokens, PartitionSpec(tokens[0]), tokens)  # type: ignore[arg-type]


def _scores(query: Array, key: Array, weights: Array) -> Array:
    """Returns scores [sequence, token, entry]. `key` has a dimension for the token if each query has its own keys."""
    rows = query if key.ndim == 4 else jax.lax.collapse(query, 1, 3)
    products = jnp.einsum("...id,...kd->...ik", rows, key).reshape(*query.shape[:3], -1)
    return (jax.nn.relu(products) * weights[..., None]).sum(2)


def _divergence(attention: Array, scores: Array, mask: Array) -> Array:
    """Returns KL(p, softmax(scores)) over the entries in the mask, where p is `attention` scaled to a sum of 1."""
    attention = jnp.where(mask, attention, 0)
    total = attention.sum(2, keepdims=True)
    p = attention / jnp.where(total > 0, total, 1)
    log_q = jax.nn.log_softmax(jnp.where(mask, scores, MASKED))
    return (p * (jnp.log(jnp.where(p > 0, p, 1)) - jnp.where(mask, log_q, 0))).sum(2)
