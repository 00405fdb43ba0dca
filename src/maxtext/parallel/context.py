"""Two ways to mix the tokens of rows that the context axis splits. Both run inside a shard_map.

Arrays are [row, token, head, ...]. Layers keep tokens in their order, so nothing else knows of this axis.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def on_whole_rows(function: Callable[..., Array], *arrays: Array) -> Array:
    """Ulysses: devices trade tokens for heads, so each has the same work, whatever the mask."""
    whole = (lax.all_to_all(x, "context", 2, 1, tiled=True) for x in arrays)
    return lax.all_to_all(function(*whole), "context", 1, 2, tiled=True)


def with_all_keys(function: Callable[..., Array], balanced: bool, query: Array, key: Array, value: Array) -> Array:
    """`function` also gets `order` [device, query]: where in the row each device's queries stand.

    To balance a causal mask, device i swaps the second half of its queries with device n - 1 - i.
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


def own(table: Any) -> Array:
    """This device's entry of the first dimension."""
    return jnp.asarray(table)[lax.axis_index("context")]
