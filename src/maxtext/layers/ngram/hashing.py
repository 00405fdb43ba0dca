"""Hashes n-grams of tokens. The hash has 64 bits, which are kept as two uint32, as JAX's 64-bit types are off."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.layers.ngram.keys import NgramSpec


class Uint64(NamedTuple):
    high: Array
    low: Array


def hashed(ngram: NgramSpec, history: Sequence[Array]) -> Array:
    """Returns each head's row among its own, as [..., head]. `history` has the tokens, then those 1, 2, ... earlier.

    The hash of an n-gram is the exclusive or of its tokens' products with their multipliers.
    """
    products = [_product(tokens, multiplier) for tokens, multiplier in zip(history, ngram.multipliers, strict=True)]
    _, *hashes = itertools.accumulate(products, lambda one, other: Uint64(one.high ^ other.high, one.low ^ other.low))
    divisors = np.array(ngram.head_rows, np.uint32).reshape(len(hashes), -1)
    return jnp.concatenate([_remainders(*pair) for pair in zip(hashes, divisors, strict=True)], axis=-1)


def _product(tokens: Array, multiplier: int) -> Uint64:
    """Multiplies in digits of 16 bits, whose products fit 32."""
    tokens, (high, low) = tokens.astype(jnp.uint32), map(np.uint32, divmod(multiplier, 2**32))
    lower = (tokens >> 16) * (low & 0xFFFF) + ((tokens & 0xFFFF) * (low & 0xFFFF) >> 16)
    middle = (tokens & 0xFFFF) * (low >> 16) + (lower & 0xFFFF)
    carried = (tokens >> 16) * (low >> 16) + (lower >> 16) + (middle >> 16)
    return Uint64(tokens * high + carried, tokens * low)


def _remainders(value: Uint64, divisors: np.ndarray) -> Array:
    """Divides by each divisor, in a long division that brings down as many bits at a time as cannot overflow."""
    step = 32 - int(divisors.max()).bit_length()
    remainders, low = value.high[..., None] % divisors, value.low[..., None]
    for done in range(0, 32, step):
        bits = min(step, 32 - done)
        remainders = (remainders << bits | low << done >> (32 - bits)) % divisors
    return remainders.astype(jnp.int32)
