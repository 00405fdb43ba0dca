"""Two kinds of context parallelism, for sequences that the context axis shards. Both run inside a shard_map.

Arrays are [batch, token, head, ...]. Layers keep tokens in their order, so nothing else knows of this axis.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def on_whole_sequences(function: Callable[..., Array], *arrays: Array) -> Array:
    """Calls `function` on whole sequences of some heads (Ulysses), so each device has the same work under any mask."""
    whole = (lax.all_to_all(x, "context", 2, 1, tiled=True) for x in arrays)
    return lax.all_to_all(function(*whole), "context", 1, 2, tiled=True)


def with_all_keys(function: Callable[..., Array], balanced: bool, query: Array, key: Array, value: Array) -> Array:
    """Calls `function` on this device's queries, with the keys and values of whole sequences all-gathered.

    `function` also gets `order` [device, query], the position of each device's queries. With `balanced`, device i swaps
    the second half of its queries with device n - 1 - i, which evens out the work under a causal mask.
    """
    count = lax.axis_size("context")
    order = np.arange(count * query.shape[1], dtype=np.int32).reshape(count, -1)
    half = query.shape[1] // 2

    def swapped(x: Array) -> Array:
        pairs = [(device, count - 1 - device) for device in range(count)]
        return jnp.concatenate([x[:, :half], lax.ppermute(x[:, half:], "context", pairs)], 1) if balanced else x

    if balanced:
        order = np.concatenate([order[:, :half], order[::-1, half:]], 1)
    keys = (lax.all_gather(x, "context", axis=1, tiled=True) for x in (key, value))
    return swapped(function(swapped(query), *keys, order=order))


def local_entry(table: Any) -> Array:
    """Returns table[i], where i is this device's index on the context axis."""
    return jnp.asarray(table)[lax.axis_index("context")]
