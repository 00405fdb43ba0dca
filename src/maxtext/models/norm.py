"""RMS normalisation, computed in float32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxtext.models.weights import Init, declare
from maxtext.specs.model import ModelSpec


class RMSNorm(nnx.Module):
    def __init__(self, spec: ModelSpec, size: int) -> None:
        self.epsilon, self.offset = spec.norm_epsilon, spec.scales.gain_offset
        self.scale = declare(spec, Init(mean=1 - self.offset), norm=size)

    def __call__(self, x: Array) -> Array:
        exact = x.astype(jnp.float32)
        normal = exact * jax.lax.rsqrt(jnp.mean(exact * exact, axis=-1, keepdims=True) + self.epsilon)
        return (normal * (self.offset + self.scale[...].astype(jnp.float32))).astype(x.dtype)


class NoNorm(nnx.Module):
    def __call__(self, x: Array) -> Array:
        return x


def norm_if(wanted: bool, spec: ModelSpec, size: int) -> RMSNorm | NoNorm:
    return RMSNorm(spec, size) if wanted else NoNorm()
