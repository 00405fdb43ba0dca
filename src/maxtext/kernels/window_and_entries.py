"""Attention over a sliding window of tokens and over compressed entries, in one softmax.

All heads share one array that is both the keys and the values. The window is a band that tiles of queries share, so it
needs no gather. No array has both a whole sequence's queries and all of its tokens or entries. `query_blocks.py`
defines entries, `chosen` and `Visible`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from maxtext.kernels.blocked_attention import MASKED
from maxtext.kernels.chosen_rows import gatherer
from maxtext.kernels.query_blocks import Visible, as_mask, by_query_blocks, dividing, split_tokens
from maxtext.kernels.sparse_attention import Attended, over_head_shards
from maxtext.kernels.target import Target
from maxtext.specs.sparse import gathers_entries

TILE = 16  # The queries that share a band of keys, which is longer than the window by one less than this.


def attend(
    query: Array,
    tokens: Array,
    positions: Array,
    entries: Array | None,
    seen: Array | Visible | None,
    sinks: Array | None,
    target: Target,
) -> Attended:
    """Computes attention of scaled queries [sequence, token, head, dim].

    `tokens` [sequence, window - 1 + token, dim] has the keys of the queries' own tokens, after those that come before
    the first. A query sees no further back than its position, of `positions` [sequence, token]. `seen` says which of
    `entries` [sequence, entry, dim] it sees too. `sinks` [head] adds a logit with no value to each softmax.
    """
    rules, (length, dim) = target.rules, query.shape[1::2]
    window, wide = tokens.shape[1] - length + 1, dividing(rules, rules.wide, query.shape)
    count = 0 if entries is None else entries.shape[1]
    chosen = 0 if seen is None or isinstance(seen, Visible) else seen.shape[2]
    gathers = chosen > 0 and gathers_entries(count, chosen, target.tuning.platform)

    def per_device(query: Array, tokens: Array, positions: Array, entries: Any, seen: Any, sinks: Any) -> Attended:
        own, heads = query.shape[1:3]
        if own < length:
            tokens = jax.lax.dynamic_slice_in_dim(tokens, own * jax.lax.axis_index("context"), own + window - 1, 1)
        tile = min(TILE, own)
        gather = gatherer(entries, rules) if gathers else None
        entries = entries.astype(jnp.float32) if count else None  # The blocks add up its gradient in this type.

        def block(query: Array, band: Array, positions: Array, seen: Any) -> Attended:
            """Attends for some tiles. Each array leads with [sequence, tile]."""
            back = jnp.arange(tile)[:, None] + window - 1 - jnp.arange(band.shape[2])
            parts = [("btkd", band, (back >= 0) & (back < window) & (back <= positions[..., None]))]
            flat = jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), seen)
            if gather:
                parts.append(("btqkd", gather(flat).reshape(*seen.shape, dim), seen >= 0))
            elif count:
                parts.append(("bkd", entries.astype(query.dtype), as_mask(flat, count).reshape(*positions.shape, -1)))
            output, weights = _joint_softmax(query, parts, sinks)
            if not chosen:
                return Attended(output, None)
            summed = jax.lax.stop_gradient(weights[1]).sum(3)
            summed = summed if gathers else jnp.take_along_axis(summed, seen.clip(min=0), axis=3)
            return Attended(output, jnp.where(seen < 0, 0, summed))

        query, positions, seen = jax.tree.map(lambda x: split_tokens(x, tile), (query, positions, seen))
        elements = tile * (heads * max(window + tile, dim) + (chosen * max(heads, dim) if gathers else count * heads))
        result = by_query_blocks(block, (query, _bands(tokens, window, tile), positions, seen), elements, target)
        output, probabilities = jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3)[:, :own], result)
        return Attended(output, over_head_shards(probabilities, wide, rules))

    by_token, whole = PartitionSpec(*wide[:2]), PartitionSpec(wide[0])
    specs = [wide, whole, by_token, whole, by_token, PartitionSpec(wide[2])]
    sharded = rules.shard_map(per_device, specs, Attended(wide, by_token))  # type: ignore[arg-type]
    return jax.tree.map(
        lambda x: checkpoint_name(x, "context"), sharded(query, tokens, positions, entries, seen, sinks)
    )


def _joint_softmax(
    query: Array, parts: list[tuple[str, Array, Array]], sinks: Array | None
) -> tuple[Array, list[Array]]:
    """Returns the output for queries [sequence, tile, token, head, dim], and the probabilities in each part.

    A part is some keys with the subscripts of their axes, and a mask [sequence, tile, token, key].
    """
    logits = [
        jnp.where(
            mask[..., None, :],
            jnp.einsum(f"btqhd,{axes}->btqhk", query, keys, preferred_element_type="float32"),
            MASKED,
        )
        for axes, keys, mask in parts
    ]
    sink = MASKED if sinks is None else sinks[:, None]
    shift: Any = sink
    for each in logits:
        shift = jax.lax.stop_gradient(jnp.maximum(shift, each.max(4, keepdims=True)))
    # A query always sees its own token, so the masked logits give 0.
    exponentials = [jnp.exp(each - shift) for each in logits]
    total = sum((each.sum(4, keepdims=True) for each in exponentials), jnp.exp(sink - shift))
    weights = [each / total for each in exponentials]
    outputs = [
        jnp.einsum(f"btqhk,{axes}->btqhd", each.astype(query.dtype), keys)
        for each, (axes, keys, _) in zip(weights, parts, strict=True)
    ]
    return sum(outputs[1:], outputs[0]), weights


def _bands(tokens: Array, window: int, tile: int) -> Array:
    """Returns the keys that the windows of each tile cover, as [sequence, tile, key, dim].

    The bands are slices, as the gradient of a gather is a scatter, whose sums a GPU takes in any order.
    """
    count, steps = -(-(tokens.shape[1] - window + 1) // tile), -(-(window - 1) // tile)
    if count == 1:
        return tokens[:, None]
    tokens = jnp.pad(tokens, [(0, 0), (0, (count + steps) * tile - tokens.shape[1]), (0, 0)])
    tiles = tokens.reshape(len(tokens), count + steps, tile, -1)
    return jnp.concatenate([tiles[:, step : step + count] for step in range(steps + 1)], axis=2)
