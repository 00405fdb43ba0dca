"""An optimization barrier that steers what XLA fuses."""

import jax
from jax import Array


def materialize(x: Array) -> Array:
    """Makes an accelerator store x and its gradient in memory. A CPU gets no barrier, which would only add copies."""
    return jax.lax.platform_dependent(x, cpu=lambda x: x, default=jax.lax.optimization_barrier)
