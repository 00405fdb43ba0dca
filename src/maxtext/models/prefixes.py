"""Two ways to compute a prefix only once: beside its continuations in one row, or in a cache from earlier calls.

A mixer that finds one in `Context.prefixes` mixes through it. Both attend in plain JAX, by the tokens' positions.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from maxtext.kernels import delta_rule
from maxtext.kernels.attention import masked
from maxtext.layers.attention.keys import AttentionSpec
from maxtext.specs.model import ModelSpec

FEWEST_QUERIES, MOST_BLOCKS = 128, 16


def obstacle(spec: ModelSpec) -> str:
    """What may make a prefix's activations depend on later tokens, or keep a state that is not known here."""
    if spec.moe and spec.routing.pools and spec.routing.pools.evaluation < spec.moe.experts:
        return "emo_eval_document_expert_pool"
    kinds = [use.kind for layer in spec.layers for use in layer.uses]
    kinds += [spec.moe.router.kind] if spec.moe and spec.moe.router else []
    return next((str(kind) for kind in kinds if kind.module), "")


class Branches(NamedTuple):
    """Each segment is a trunk, numbered 0, and then branches that see the trunk and themselves. Only attention can."""

    segments: Array  # [row, token], as the others.
    numbers: Array
    positions: Array

    def attend(self, query: Array, key: Array, value: Array, layer: AttentionSpec, *options: Any) -> Array:
        length, parts = query.shape[1], []
        size = max(FEWEST_QUERIES, -(-length // MOST_BLOCKS))
        for start in range(0, length, size):
            end = min(start + size, length)
            ours = Branches(*(array[:, start:end, None] for array in self))
            theirs = Branches(*(array[:, None, :end] for array in self))
            mask = (ours.segments == theirs.segments) & ((theirs.numbers == 0) | (ours.numbers == theirs.numbers))
            mask &= _in_reach(ours.positions, theirs.positions, layer)
            parts.append(masked(query[:, start:end], key[:, :end], value[:, :end], mask, *options))
        return jnp.concatenate(parts, axis=1)


class Cache:
    """What one layer keeps of each row's earlier tokens. In each call, a row's real tokens come before its padding."""

    def __init__(self, held: dict[str, Array], capacity: int, positions: Array, real: Array) -> None:
        """`held` is empty at first, and is updated as the layer is traced."""
        self.held, self.capacity, self.positions, self.real = dict(held), capacity, positions, real

    def attend(self, query: Array, key: Array, value: Array, layer: AttentionSpec, *options: Any) -> Array:
        """Padding is written too. Real tokens replace it before any can see it."""
        places = jnp.arange(len(query))[:, None], self.positions
        for name, new in (("keys", key), ("values", value)):
            earlier = self._earlier(name, new, self.capacity)
            self.held[name] = earlier.at[places].set(new, mode="drop", unique_indices=True)
        mask = _in_reach(self.positions[:, :, None], jnp.arange(self.capacity), layer)
        return masked(query, self.held["keys"], self.held["values"], mask, *options)

    def with_last(self, name: str, count: int, function: Callable[[Array], Array], x: Array) -> Array:
        """A causal function of x [row, token, channel] that reaches back so many tokens."""
        joined = jnp.concatenate([self._earlier(name, x, count), x], axis=1)
        self.held[name] = jnp.take_along_axis(joined, (self.real.sum(1)[:, None] + jnp.arange(count))[..., None], 1)
        return function(joined)[:, count:]

    def delta_rule(self, query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> Array:
        log_decay, beta = (jnp.where(self.real[:, :, None, None], each, 0) for each in (log_decay, beta))
        self.held["state"], output = delta_rule.from_state(self.held.get("state"), query, key, value, log_decay, beta)
        return output.astype(value.dtype)

    def _earlier(self, name: str, like: Array, length: int) -> Array:
        return self.held[name] if name in self.held else jnp.zeros((len(like), length, *like.shape[2:]), like.dtype)


def _in_reach(queries: Array, keys: Array, layer: AttentionSpec) -> Array:
    if not layer.window:
        return keys <= queries
    near = queries // layer.window == keys // layer.window if layer.chunked else queries - keys < layer.window
    return (keys <= queries) & near
