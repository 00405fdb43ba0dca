"""Cuts each document into blocks of tokens, counted from its own start. Only whole blocks are numbered."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.query_blocks import Visible


class Blocks(NamedTuple):
    """The whole blocks of a batch, and where each query stands among them."""

    members: Array  # [sequence, block, member]: the indices of the blocks' tokens. No query sees a spare block.
    block_positions: Array  # [sequence, block]: the position of a block's first token in its document.
    positions: Array  # [sequence, token]: that of the query,
    first_token: Array  # the index of its document's first token,
    first_block: Array  # and the number of its document's first block.

    @property
    def size(self) -> int:
        return self.members.shape[2]

    @property
    def visible(self) -> Visible:
        """The blocks of each query's document that end at the query or before it."""
        return Visible(self.first_block[..., None], (self.first_block + (self.positions + 1) // self.size)[..., None])

    @property
    def causal(self) -> Visible:
        """The tokens of each query's document, up to the query."""
        return Visible(self.first_token[..., None], (self.first_token + self.positions + 1)[..., None])

    def tokens_of(self, chosen: Array) -> Array:
        """Returns the indices of the chosen blocks' tokens, then those of the query's unfinished block, or else -1."""
        size, seen = self.size, self.positions[..., None] + 1
        whole = (chosen - self.first_block[..., None])[..., None] * size + jnp.arange(size)
        whole = jax.lax.collapse(jnp.where(chosen[..., None] < 0, -1, whole), 2, 4)
        unfinished = seen // size * size + jnp.arange(size - 1)
        positions = jnp.concatenate([whole, jnp.where(unfinished < seen, unfinished, -1)], axis=2)
        return jnp.where(positions < 0, -1, self.first_token[..., None] + positions)


def of_sequences(positions: Array, size: int) -> Blocks:
    """Returns the blocks of packed sequences whose tokens have these positions [sequence, token]."""
    length = positions.shape[1]
    indices, ended = jnp.arange(length), jnp.cumsum(positions % size == size - 1, axis=1)
    numbers = jnp.arange(max(length // size, 1))
    last_tokens = jax.vmap(lambda ended: jnp.searchsorted(ended, numbers + 1, method="scan_unrolled"))(ended)
    members = (last_tokens[..., None] + jnp.arange(1 - size, 1)).clip(0, length - 1)
    block_positions = jnp.take_along_axis(positions, members[..., 0], axis=1)
    return Blocks(members, block_positions, positions, indices - positions, ended - (positions + 1) // size)


def of_cache(positions: Array, size: int, length: int) -> Blocks:
    """Returns the blocks of a cache of `length` tokens, which holds one document for each sequence."""
    count, zeros = max(length // size, 1), jnp.zeros_like(positions)
    members = jnp.arange(count * size).clip(max=length - 1).reshape(count, size)
    members = jnp.broadcast_to(members, (len(positions), count, size))
    return Blocks(members, members[..., 0], positions.clip(max=length - 1), zeros, zeros)
