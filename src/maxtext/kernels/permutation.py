"""Copies tokens into the rows of a buffer, and sums such rows by token. Both ways and their gradients are gathers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.flatten_util import ravel_pytree

from maxtext.specs.remat import ROUTES


class Sorted(NamedTuple):
    """The result of a stable sort of integer keys."""

    order: Array  # The flat positions of the keys, in order of key.
    place: Array  # The inverse: each key's position in the sorted order.
    counts: Array  # How often each key occurs.


def sort(keys: Array, key_count: int) -> Sorted:
    """Sorts keys from 0 to `key_count`. A key equal to `key_count` is unused: it comes last, and is not counted."""
    order = jnp.argsort(keys.ravel(), stable=True)
    return Sorted(order, jnp.argsort(order).reshape(keys.shape), count(keys, key_count))


def count(keys: Array, key_count: int) -> Array:
    """Returns how often each key below `key_count` occurs."""
    return (keys.reshape(-1, 1) == jnp.arange(key_count)).sum(0)


def save_for_backward(tables: Any) -> Any:
    """Marks integer tables as saved for the backward pass. As one array, they take one kernel to store."""
    flat, unravel = ravel_pytree(tables)
    return unravel(checkpoint_name(flat, ROUTES))


def for_each_choice(
    function: Callable[[Array, Array], Array], x: Array, weights: Array, sources: Array, places: Array
) -> Array:
    """Returns each token's sum of `function(rows, weights [row, 1])`, where a row copies a token for one choice.

    `places` [token, k] has each choice's row, or one out of range. `sources` [row] has each row's flat choice.
    """
    tokens = sources // places.shape[1]
    rows = permute(x, tokens, places), permute(weights.reshape(-1, 1), sources, places.reshape(-1, 1))
    return unpermute(function(*rows), tokens, places)


@jax.custom_vjp
def permute(x: Array, sources: Array, places: Array) -> Array:
    """Returns x[sources]. `places` [row of x, copy] says where each row goes, and other result rows are undefined."""
    return x.at[sources].get(mode="clip")


@jax.custom_vjp
def unpermute(rows: Array, sources: Array, places: Array) -> Array:
    """Sums the rows that `places` names for each token, which is the transpose of `permute`.

    A place out of range adds nothing, and rows that no place names may be undefined.
    """
    return rows.at[places].get(mode="fill", fill_value=0).sum(1)


permute.defvjp(
    lambda x, *tables: (permute(x, *tables), tables),
    lambda tables, gradient: (unpermute(gradient, *tables), None, None),
)
unpermute.defvjp(
    lambda rows, *tables: (unpermute(rows, *tables), tables),
    lambda tables, gradient: (permute(gradient, *tables), None, None),
)
