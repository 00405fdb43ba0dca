"""Rotary position embeddings. Element i of a head is paired with element i + dim / 2."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.layers.attention.keys import Llama3Scaling, RopeSpec, YarnScaling


class Rotation(NamedTuple):
    cos: Array  # [sequence or 1, token, 1, dim / 2]
    sin: Array

    def __call__(self, x: Array, neighbours: bool = False) -> Array:
        """Rotates x [sequence, token, head, dim] in float32. Under partial RoPE its last elements stay as they are.

        Pairs of `neighbours` come out in halves too, which no dot product of a query and a key can tell.
        """
        turned, *rest = jnp.split(x.astype(jnp.float32), [2 * self.cos.shape[-1]], axis=-1)
        if neighbours:
            turned = jnp.concatenate([turned[..., ::2], turned[..., 1::2]], axis=-1)
        return jnp.concatenate([_rotated(turned, self)] + [each for each in rest if each.size], axis=-1)


@jax.custom_vjp
def _rotated(x: Array, by: Rotation) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * by.cos - second * by.sin, second * by.cos + first * by.sin], axis=-1)


def _rotated_back(by: Rotation, gradient: Array) -> tuple[Array, None]:
    """Returns the gradient of a rotation, which is the opposite rotation."""

    def by_flipping(gradient: Array) -> Array:
        # On a GPU, XLA fuses this form into the gradient of a QK-norm, where it would write out two halves.
        halves = gradient.reshape(*gradient.shape[:-1], 2, -1)
        sines = by.sin[..., None, :] * np.array([[1], [-1]], np.float32)
        return (halves * by.cos[..., None, :] + jnp.flip(halves, -2) * sines).reshape(gradient.shape)

    opposite = partial(_rotated, by=Rotation(by.cos, -by.sin))
    return jax.lax.platform_dependent(gradient, cuda=by_flipping, default=opposite), None


_rotated.defvjp(lambda x, by: (_rotated(x, by), by), _rotated_back)


def rotation(rope: RopeSpec, head_dim: int, positions: Array) -> Rotation:
    angles = positions[:, :, None, None] * frequencies(rope, head_dim).astype(np.float32)
    # Without the barrier XLA computes the sines again for every head of every layer.
    return jax.lax.optimization_barrier(Rotation(rope.amplitude * jnp.cos(angles), rope.amplitude * jnp.sin(angles)))


def frequencies(rope: RopeSpec, head_dim: int) -> np.ndarray:
    """Returns each pair's frequency. Both scalings divide the low ones by `factor`, and blend into the high ones."""
    head_dim = int(head_dim * rope.partial)
    pairs = np.arange(head_dim // 2)
    plain = rope.theta ** (-2 * pairs / head_dim) / rope.slowdown * (pairs < rope.proportion * head_dim // 2)
    match rope.scaling:
        case None:
            return plain
        case Llama3Scaling(factor, length, low, high):
            slowed = (high - length * plain / (2 * math.pi)) / ((high - low) or 1e-12)
        case YarnScaling(factor, length, fast, slow, truncate):
            start, end = (head_dim / 2 * math.log(length / (2 * math.pi * turns), rope.theta) for turns in (fast, slow))
            if truncate:
                start, end = math.floor(start), math.ceil(end)
            start, end = max(start, 0), min(end, head_dim - 1)
            slowed = (pairs - start) / ((end - start) or 1e-3)
    slowed = slowed.clip(0, 1)
    return plain * (1 - slowed + slowed / factor)
