"""What the indexer and sparse attention share: the entries that a query sees, and a loop over blocks of queries.

An entry is whatever has a key: a token, or a group of tokens that were compressed into one. `chosen` always means
int32 [sequence, token, count], which holds the numbers of distinct entries in any order, and -1 in unused places.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from maxtext.kernels.embedding import on_gpus, segment_sum
from maxtext.kernels.target import Target
from maxtext.parallel.rules import Rules

FEWEST_QUERIES = 16
# The number of elements in a block's largest array. A CPU's blocks should stay in its cache.
CPU_BLOCK_ELEMENTS, BLOCK_ELEMENTS = 2**20, 2**28


class Visible(NamedTuple):
    """Lets each query see the entries from `first` up to, but without, `end`. Both are [sequence, token, range].

    A query may have several ranges, such as a window of tokens and the compressed entries of its document.
    """

    first: Array
    end: Array


def as_mask(seen: Array | Visible, entries: int) -> Array:
    """Returns which entries each query sees as [sequence, token, entry], from its chosen entries or its ranges."""
    if isinstance(seen, Visible):
        numbers = jnp.arange(entries)
        return ((seen.first[..., None] <= numbers) & (numbers < seen.end[..., None])).any(2)
    return spread(jnp.ones(seen.shape, bool), seen, entries)


def spread(values: Array, chosen: Array, entries: int) -> Array:
    """Moves the values of the chosen entries to their places in an array of zeros [sequence, token, entry]."""
    places = jnp.where(chosen < 0, entries + jnp.arange(chosen.shape[2]), chosen)

    def row(values: Array, places: Array) -> Array:
        return jnp.zeros(entries, values.dtype).at[places].set(values, mode="drop", unique_indices=True)

    return jax.vmap(jax.vmap(row))(values, places)


def gathered(table: Array, chosen: Array, dtype: Any, rules: Rules) -> Array:
    """Returns the chosen rows of table [sequence, entry, ...] as [sequence, token, count, ...] in `dtype`.

    Unused places get a row that the caller must mask. The table should be float32, as its gradient is summed in its
    type. On a GPU that sum has a fixed order.
    """
    sequences, entries = table.shape[:2]
    rows = chosen.clip(min=0) + entries * jnp.arange(sequences)[:, None, None]
    flat = _rows(sequences * entries, dtype, on_gpus(rules), table.reshape(sequences * entries, -1), rows)
    return flat.reshape(*chosen.shape, *table.shape[2:])


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _rows(count: int, dtype: Any, in_order: bool, table: Array, rows: Array) -> Array:
    return table.astype(dtype).at[rows].get(mode="promise_in_bounds")


def _rows_backward(count: int, dtype: Any, in_order: bool, rows: Array, gradient: Array) -> tuple[Array, None]:
    vectors = gradient.reshape(rows.size, -1).astype(jnp.float32)
    return (segment_sum if in_order else jax.ops.segment_sum)(vectors, rows.ravel(), count), None


_rows.defvjp(lambda *arguments: (_rows(*arguments), arguments[-1]), _rows_backward)


def by_query_blocks(function: Callable[..., Any], per_query: Sequence[Any], elements: int, target: Target) -> Any:
    """Calls `function` on blocks of the arrays [sequence, token, ...] in `per_query`, and joins its results.

    `elements` is the size of the function's largest array for one query. The backward pass recomputes each block.
    """
    sequences, length = jax.tree.leaves(per_query)[0].shape[:2]
    budget = CPU_BLOCK_ELEMENTS if target.tuning.platform == "cpu" else BLOCK_ELEMENTS
    size = max(FEWEST_QUERIES, 2 ** (budget // (sequences * elements)).bit_length() // 2)
    if length <= size:
        return jax.checkpoint(function)(*per_query)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2), mode="edge")
        return x.reshape(sequences, -1, size, *x.shape[2:]).swapaxes(0, 1)

    block = jax.checkpoint(lambda arrays: function(*arrays), prevent_cse=False)
    results = jax.lax.map(block, jax.tree.map(split, tuple(per_query)))
    return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :length], results)


def dividing(rules: Rules, spec: PartitionSpec, shape: Sequence[int]) -> PartitionSpec:
    """Returns `spec` without the axes that do not divide their dimension, as the few tokens of generation may not."""
    axes = [(each,) if isinstance(each, str) else each or () for each in spec]
    return PartitionSpec(*(() if size % rules.size(each) else each for each, size in zip(axes, shape, strict=False)))
