"""RMS normalisation, computed in float32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxtext.layers.part import LayerNorm
from maxtext.layers.table import Init, Norm
from maxtext.models.weights import declare
from maxtext.specs.model import ModelSpec


def unit_rms(x: Array, epsilon: float) -> Array:
    """The norm without gains, in float32."""
    exact = x.astype(jnp.float32)
    return exact * jax.lax.rsqrt(jnp.mean(exact * exact, axis=-1, keepdims=True) + epsilon)


class RMSNorm(nnx.Module):
    def __init__(self, spec: ModelSpec, *shape: int, epsilon: float | None = None) -> None:
        """The norm is over the last axis. `shape` is that of the gains: [size], or [head, size]."""
        self.epsilon, self.offset = epsilon or spec.norm_epsilon, spec.scales.gain_offset
        self.scale = declare(spec, Init(mean=1 - self.offset), **Norm(*shape).sizes)

    def __call__(self, x: Array) -> Array:
        normal = unit_rms(x, self.epsilon)
        return (normal * (self.offset + self.scale[...].astype(jnp.float32))).astype(x.dtype)


class NoNorm(nnx.Module):
    def __call__(self, x: Array) -> Array:
        return x


def norm_if(wanted: bool, spec: ModelSpec, *shape: int) -> RMSNorm | NoNorm:
    return RMSNorm(spec, *shape) if wanted else NoNorm()


def build(part: LayerNorm) -> RMSNorm:
    return RMSNorm(part.model, part.model.emb_dim)
