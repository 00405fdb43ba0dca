"""Kimi K2's QK-clip: after a step, a head whose largest logit passed the threshold is scaled back to it."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.layers.attention.spec import AttentionPart
from maxtext.layers.part import stacks
from maxtext.models.weights import Params
from maxtext.specs.model import ModelSpec


def clipped(spec: ModelSpec, params: Params, largest: Array, threshold: float) -> Params:
    """`largest` is [layer, head], over the step's whole batch."""
    factors, changed = threshold / jnp.maximum(largest, threshold), {}
    for stack, part in stacks(spec).items():
        for weight, powers in part.clip_powers().items() if isinstance(part, AttentionPart) else ():
            name, own = f"layers.{stack}.{weight}", factors[np.array(spec.owners[stack])]
            columns = (own[:, :, None] ** np.array(powers, np.float32)).reshape(len(own), -1)
            columns = columns[:, None] if weight.endswith("kernel") else columns
            changed[name] = (params[name] * columns).astype(params[name].dtype)
    return params | changed
