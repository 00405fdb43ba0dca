"""RMS normalisation, computed in float32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxtext.layers.table import Init, Norm
from maxtext.models.weights import declare
from maxtext.specs.model import ModelSpec


def unit_rms(x: Array, epsilon: float) -> Array:
    """Normalizes the last axis without gains, and returns float32."""
    exact = x.astype(jnp.float32)
    return exact * jax.lax.rsqrt(jnp.mean(exact * exact, axis=-1, keepdims=True) + epsilon)


def rms_norm(x: Array, scale: Array, offset: float, epsilon: float) -> Array:
    """Normalizes the last axis, and multiplies by `offset + scale`."""
    return (unit_rms(x, epsilon) * (offset + scale.astype(jnp.float32))).astype(x.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, spec: ModelSpec, *shape: int, epsilon: float | None = None) -> None:
        """Declares gains of this shape, which is [size] or [head, size]."""
        self.epsilon, self.offset = epsilon or spec.norm_epsilon, spec.scales.gain_offset
        self.scale = declare(spec, Init(mean=1 - self.offset), **Norm(*shape).sizes)

    def __call__(self, x: Array) -> Array:
        return rms_norm(x, self.scale[...], self.offset, self.epsilon)
