"""Attention over the entries that each query has chosen, a block of queries at a time.

No array has both a whole sequence's queries and all of its entries, in the forward pass or the backward pass.
`query_blocks.py` defines entries, `chosen`, `Visible` and `causal`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from maxtext.kernels.blocked_attention import MASKED
from maxtext.kernels.chosen_rows import gatherer
from maxtext.kernels.matmul import nn, nt, tn
from maxtext.kernels.query_blocks import Visible, against_all_entries, as_mask, by_query_blocks, dividing
from maxtext.kernels.target import Target
from maxtext.parallel.rules import Rules
from maxtext.specs.sparse import gathers_entries

Tables = tuple[Array, Array | None]  # The keys, and the values unless they are a part of the keys.


class Attended(NamedTuple):
    output: Array  # [sequence, token, head, value dim]
    # [sequence, token, count]: each chosen entry's probability, summed over the heads. It has no gradient, and is the
    # target of the indexer's loss. It is None where the queries were given ranges.
    probabilities: Array | None


def sparse_attention(
    query: Array,
    key: Array,
    value: Array | int,
    seen: Array | Visible,
    target: Target,
    sinks: Array | None = None,
    causal: bool = False,
) -> Attended:
    """Computes attention of scaled queries [sequence, token, head, dim] over the entries that each one sees.

    `key` and `value` are [sequence, entry, kv head, dim]. If `value` is a number, the values are that many leading
    elements of the keys, which are then gathered only once. `seen` holds the chosen entries, or ranges of entries, for
    which every logit is computed and then masked. `sinks` [head] adds a logit with no value to each softmax. A query
    that sees nothing gets zeros.
    """
    rules = target.rules
    wide = dividing(rules, rules.wide, query.shape)
    key, key_spec = for_head_shards(key, wide, rules)
    values, width = (None, value) if isinstance(value, int) else (for_head_shards(value, wide, rules)[0], None)

    def per_device(query: Array, tables: Tables, seen: Array | Visible, sinks: Array | None) -> Attended:
        if not isinstance(seen, Visible) and gathers_entries(key.shape[1], seen.shape[2], target.tuning.platform):
            output, probabilities = _gathering(query, tables, seen, sinks, target)
        else:
            output, probabilities = _masking(query, tables, seen, sinks, target, causal)
        return Attended(output[..., :width], over_head_shards(probabilities, wide, rules))

    tokens = PartitionSpec(*wide[:2])
    sharded = rules.shard_map(per_device, [wide, key_spec, tokens, PartitionSpec(wide[2])], Attended(wide, tokens))  # type: ignore[arg-type]
    return jax.tree.map(lambda x: checkpoint_name(x, "context"), sharded(query, (key, values), seen, sinks))


def _gathering(query: Array, tables: Tables, chosen: Array, sinks: Array | None, target: Target) -> Attended:
    (kv_heads, dim), gatherers = tables[0].shape[2:], jax.tree.map(lambda x: gatherer(x, target.rules), tables)

    def block(query: Array, chosen: Array) -> Attended:
        key, value = jax.tree.map(lambda gather: gather(chosen).swapaxes(2, 3), gatherers)
        grouped = query.reshape(*query.shape[:2], kv_heads, -1, dim)
        sink_logits = None if sinks is None else sinks.reshape(kv_heads, -1, 1)
        output, weights = _attend(grouped, key, value, (chosen >= 0)[:, :, None, None], sink_logits)
        return Attended(jax.lax.collapse(output, 2, 4), jax.lax.stop_gradient(weights).sum((2, 3)))

    return by_query_blocks(block, (query, chosen), chosen.shape[2] * max(query.shape[2], kv_heads * dim), target)


def _masking(
    query: Array, tables: Tables, seen: Array | Visible, sinks: Array | None, target: Target, causal: bool
) -> Attended:
    entries, heads = tables[0].shape[1], query.shape[2]
    tables = jax.tree.map(lambda x: x.swapaxes(1, 2).astype(jnp.float32), tables)  # Gradients add up in this type.

    def block(needed: int, query: Array, seen: Array | Visible) -> Attended:
        key, value = jax.tree.map(lambda x: x[:, :, :needed].astype(query.dtype), tables)
        grouped, mask, sink_logits = _by_kv_head(query, key.shape[1], as_mask(seen, needed), sinks)
        output, weights = _attend(grouped, key, value, mask, sink_logits)
        output = output.reshape(len(query), heads, query.shape[1], -1).swapaxes(1, 2)
        if isinstance(seen, Visible):
            return Attended(output, None)
        summed = jax.lax.stop_gradient(weights).reshape(len(query), heads, -1, needed).sum(1)
        return Attended(output, jnp.where(seen < 0, 0, jnp.take_along_axis(summed, seen, axis=2, mode="clip")))

    return against_all_entries(block, (query, seen), entries, heads, target, causal)


def summed_probabilities(query: Array, key: Array, mask: Array, sinks: Array | None) -> Array:
    """Returns a block's attention [sequence, token, entry] under a mask of that shape, summed over the heads."""
    grouped, mask, sink_logits = _by_kv_head(query, key.shape[2], mask, sinks)
    weights = _softmax(nt(grouped, key.swapaxes(1, 2)), mask, sink_logits)[0]
    return weights.reshape(len(query), query.shape[2], -1, key.shape[1]).sum(1)


def _by_kv_head(query: Array, kv_heads: int, mask: Array, sinks: Array | None) -> tuple[Array, Array, Array | None]:
    """Stacks the heads that share a KV head, so that queries, mask and sinks are [..., kv head, group * token, n]."""
    sequences, length, heads, dim = query.shape
    sink_logits = None if sinks is None else jnp.repeat(sinks, length).reshape(kv_heads, -1, 1)
    grouped = query.swapaxes(1, 2).reshape(sequences, kv_heads, -1, dim)
    return grouped, jnp.tile(mask, (1, heads // kv_heads, 1))[:, None], sink_logits


def _softmax(logits: Array, mask: Array, sinks: Array | None) -> tuple[Array, Array]:
    """Returns the probabilities of the entries, and those of the sinks."""
    logits, sink = jnp.where(mask, logits, MASKED), MASKED / 2 if sinks is None else sinks
    shift = jnp.maximum(logits.max(-1, keepdims=True), sink)
    weights, sink_weights = jnp.exp(logits - shift), jnp.exp(sink - shift)
    inverse_sum = 1 / (weights.sum(-1, keepdims=True) + sink_weights)
    return weights * inverse_sum, sink_weights * inverse_sum


def _forward(query: Array, key: Array, value: Array | None, mask: Array, sinks: Array | None) -> tuple[Any, Any]:
    """Returns the output and the probabilities of queries [..., query, dim] over keys [..., entry, dim].

    With no `value`, the whole keys are the values: a slice of them would be copied.
    """
    weights, sink_weights = _softmax(nt(query, key), mask, sinks)
    output = nn(weights.astype(key.dtype), key if value is None else value).astype(query.dtype)
    return (output, weights), (query, key, value, sinks, weights, sink_weights)


def _backward(residuals: Any, gradients: tuple[Array, Array]) -> tuple[Array | None, ...]:
    """Returns the gradients from that of the output. The probabilities take none."""
    (query, key, value, sinks, weights, sink_weights), d_output = residuals, gradients[0]
    d_weights, dtype = nt(d_output, key if value is None else value), query.dtype
    delta = (weights * d_weights).sum(-1, keepdims=True)
    d_logits, weights = (weights * (d_weights - delta)).astype(dtype), weights.astype(dtype)
    d_query = nn(d_logits, key).astype(dtype)
    d_sinks = None if sinks is None else -(sink_weights * delta).reshape(-1, *sinks.shape).sum(0)
    if value is not None:
        return d_query, tn(d_logits, query).astype(dtype), tn(weights, d_output).astype(dtype), None, d_sinks
    # One matmul adds up the keys' two gradients, so that only their sum is written.
    factors = jnp.concatenate([d_logits, weights], axis=-2), jnp.concatenate([query, d_output], axis=-2)
    return d_query, jnp.einsum("...qk,...qd->...kd", *factors), None, None, d_sinks


_attend = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0])
_attend.defvjp(_forward, _backward)


def for_head_shards(key: Array, wide: PartitionSpec, rules: Rules) -> tuple[Array, PartitionSpec]:
    """Returns keys [sequence, entry, kv head, dim] with a sharding that gives each device those of its query heads."""
    if key.shape[2] == 1 or not wide[2]:
        return key, PartitionSpec(wide[0])
    shards = rules.size(rules.tensor)
    return jnp.repeat(key, shards // math.gcd(shards, key.shape[2]), axis=2), PartitionSpec(wide[0], None, wide[2])


def over_head_shards(x: Array | None, wide: PartitionSpec, rules: Rules) -> Array | None:
    """Adds up x over the devices among which the sharding `wide` divides the heads, inside a shard_map."""
    return jax.lax.psum(x, rules.tensor) if x is not None and wide[2] and rules.size(rules.tensor) > 1 else x
