"""What the indexer and sparse attention share: the entries that a query sees, and a loop over blocks of queries.

An entry is whatever has a key: a token, or a group of tokens that were compressed into one. `chosen` always means
int32 [sequence, token, count], which holds the numbers of distinct entries in any order, and -1 in unused places.
`causal` always promises that the entries are the queries' own tokens, and that no query sees a later one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from maxtext.kernels.blocked_attention import KEEP_WEIGHTS_UP_TO
from maxtext.kernels.target import Target
from maxtext.parallel.rules import Rules

FEWEST_QUERIES, MOST_QUERIES = 16, 512
# The number of elements in a block's largest array. A CPU's blocks should stay in its cache.
CPU_BLOCK_ELEMENTS, BLOCK_ELEMENTS = 2**20, 2**28
# Causal attention skips the entries after each span of queries. Spans are unrolled, so compile time grows with them.
SHORTEST_SPAN, MOST_SPANS = 128, 4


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


def split_tokens(x: Array, size: int) -> Array:
    """Splits x [sequence, token, ...] into [sequence, block, token, ...]. Copies of the last token fill its block."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2), mode="edge")
    return x.reshape(len(x), -1, size, *x.shape[2:])


def by_query_blocks(
    function: Callable[..., Any], per_query: Sequence[Any], elements: int, target: Target, keeps: bool = False
) -> Any:
    """Calls `function` on blocks of the arrays [sequence, token, ...] in `per_query`, and joins its results.

    `elements` is the size of the function's largest array for one query. The backward pass recomputes each block,
    unless the caller `keeps` their intermediate results.
    """
    sequences, length = jax.tree.leaves(per_query)[0].shape[:2]
    budget = CPU_BLOCK_ELEMENTS if target.tuning.platform == "cpu" else BLOCK_ELEMENTS
    size = min(max(2 ** (budget // (sequences * elements)).bit_length() // 2, FEWEST_QUERIES), MOST_QUERIES)
    block = function if keeps else jax.checkpoint(function, prevent_cse=length <= size)
    if length <= size:
        return block(*per_query)
    blocks = jax.tree.map(lambda x: split_tokens(x, size).swapaxes(0, 1), tuple(per_query))
    results = jax.lax.map(lambda arrays: block(*arrays), blocks)
    return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :length], results)


def against_all_entries(
    function: Callable[..., Any], per_query: Sequence[Any], entries: int, heads: int, target: Target, causal: bool
) -> Any:
    """Runs `by_query_blocks` for a function that scores every entry with each head.

    The function's first argument is the number of leading entries that its queries need. That is all of them, unless
    attention is `causal` and this device has whole sequences.
    """
    length = jax.tree.leaves(per_query)[0].shape[1]
    skips = causal and length == entries
    step = SHORTEST_SPAN * -(-length // (SHORTEST_SPAN * MOST_SPANS)) if skips else length
    keeps = target.tuning.platform == "cpu" and entries <= KEEP_WEIGHTS_UP_TO
    results = []
    for start in range(0, length, step):
        needed = min(start + step, length) if skips else entries
        span = jax.tree.map(itemgetter(np.s_[:, start : start + step]), per_query)
        results.append(by_query_blocks(partial(function, needed), span, needed * heads, target, keeps))
    return jax.tree.map(lambda *spans: jnp.concatenate(spans, axis=1), *results)


def dividing(rules: Rules, spec: PartitionSpec, shape: Sequence[int]) -> PartitionSpec:
    """Returns `spec` without the axes that do not divide their dimension, as the few tokens of generation may not."""
    axes = [(each,) if isinstance(each, str) else each or () for each in spec]
    return PartitionSpec(*(() if size % rules.size(each) else each for each, size in zip(axes, shape, strict=False)))
