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
    order: Array  # The flat positions of the keys, in order of key.
    place: Array  # Of each key in that order.
    counts: Array  # Of each key.


def sort(keys: Array, kinds: int) -> Sorted:
    """A key of `kinds` is unused. Those come last, and are not counted."""
    order = jnp.argsort(keys.ravel(), stable=True)
    return Sorted(order, jnp.argsort(order).reshape(keys.shape), count(keys, kinds))


def count(keys: Array, kinds: int) -> Array:
    return (keys.reshape(-1, 1) == jnp.arange(kinds)).sum(0)


def kept(tables: Any) -> Any:
    """Integer tables that the backward pass does not make again. As one array, they take one kernel to store."""
    flat, unravel = ravel_pytree(tables)
    return unravel(checkpoint_name(flat, ROUTES))


def for_each_choice(
    function: Callable[[Array, Array], Array], x: Array, weights: Array, sources: Array, places: Array
) -> Array:
    """Each token's sum of `function(rows, weights [row, 1])`, where a row is a copy of a token for one choice.

    `places` [token, k] has each choice's row, or one out of range. `sources` [row] has each row's flat choice.
    """
    tokens = sources // places.shape[1]
    rows = permute(x, tokens, places), permute(weights.reshape(-1, 1), sources, places.reshape(-1, 1))
    return unpermute(function(*rows), tokens, places)


@jax.custom_vjp
def permute(x: Array, sources: Array, places: Array) -> Array:
    """x[sources]. `places` [row of x, copy] says where each row goes, and the result's other rows hold anything."""
    return x.at[sources].get(mode="clip")


@jax.custom_vjp
def unpermute(rows: Array, sources: Array, places: Array) -> Array:
    """The transpose of `permute`. A place out of range adds nothing, and rows that no place names may hold anything."""
    return rows.at[places].get(mode="fill", fill_value=0).sum(1)


permute.defvjp(
    lambda x, *tables: (permute(x, *tables), tables),
    lambda tables, gradient: (unpermute(gradient, *tables), None, None),
)
unpermute.defvjp(
    lambda rows, *tables: (unpermute(rows, *tables), tables),
    lambda tables, gradient: (permute(gradient, *tables), None, None),
)
