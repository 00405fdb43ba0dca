"""Steers what XLA fuses."""

import jax
from jax import Array


def materialised(x: Array) -> Array:
    """Has an accelerator store x as it is, and likewise its gradient. On a CPU, a barrier only adds copies."""
    return jax.lax.platform_dependent(x, cpu=lambda x: x, default=jax.lax.optimization_barrier)
