"""Rounds float32 results to bfloat16 stochastically, so that updates below its resolution still count on average.

The random bits follow from the step's key, the array's name and each element's index. So they are the same on any mesh,
on every replica, and after a resume.
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

KEPT_BITS = 0xFFFF0000  # A bfloat16 is the upper half of a float32.


def widened(tree: Any) -> Any:
    """Returns the tree with its bfloat16 arrays in float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, tree)


def rounded_like(tree: Any, stored: Any, key: Array) -> Any:
    """Returns the tree with each array rounded stochastically, if its place in `stored` holds bfloat16."""
    seed = jax.random.bits(jax.random.fold_in(key, 2**31), (), jnp.uint32)  # Lower numbers give the sequences' keys.

    def rounded(path: Any, x: Array, like: Array) -> Array:
        if like.dtype != jnp.bfloat16:
            return x
        # Wrappers that a resumed run can add or remove are left out of the name, as they are in checkpoints.
        name = jax.tree_util.keystr(path).replace(".wrapped", "")
        return to_bfloat16(x, seed ^ jnp.uint32(zlib.crc32(name.encode())))

    return jax.tree.map_with_path(rounded, tree, stored)


def to_bfloat16(x: Array, seed: Array) -> Array:
    """Rounds each element to one of its two neighbours in bfloat16, with the chances that keep its expected value."""
    x = x.astype(jnp.float32)
    bits = lax.bitcast_convert_type(x, jnp.uint32) + (_random_bits(x.shape, seed) >> 16)
    rounded = lax.bitcast_convert_type(bits & jnp.uint32(KEPT_BITS), jnp.float32)
    return jnp.where(jnp.isfinite(x), rounded, x).astype(jnp.bfloat16)  # The sum could turn a NaN into a number.


def _random_bits(shape: tuple[int, ...], seed: Array) -> Array:
    """Hashes each element's index with MurmurHash3's finalizer.

    These few operations fuse into the update. `jax.random.bits` takes about a hundred, and a loop on CPUs.
    """
    index = jnp.zeros(shape, jnp.uint32)
    for dimension, size in enumerate(shape):
        index = index * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, dimension)
    bits = index ^ seed
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
