"""Adds decoupled weight decay to an optimizer's direction, plainly or cautiously (arXiv 2510.12402)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax


def weight_decay(factor: float, decayed: Callable[[Any], Any], cautious: bool) -> optax.GradientTransformation:
    """Returns the transformation. Cautious decay spares each element that the direction would make larger."""
    if not cautious:
        return optax.add_decayed_weights(factor, decayed)

    def add(directions: Any, params: Any) -> Any:
        return jax.tree.map(lambda u, p: u + factor * jnp.where(u * p >= 0, p, 0), directions, params)

    return optax.masked(optax.stateless(add), decayed)
