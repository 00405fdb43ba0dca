"""How a sublayer reads the gated residual's streams, and how it writes to them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.models.context import Context
from maxtext.models.norm import RMSNorm, rms_norm


def around(branch: Callable[[Array], Array], weights: Any, streams: Array, count: int, context: Context) -> Array:
    """Returns the streams after the sublayer `branch`."""
    normed = norm_each(weights.norm, streams, count)
    output = branch(_read(weights, normed, count, context))
    gates = 2 * jax.nn.sigmoid(weights.write(normed, context).astype(jnp.float32) / count)
    return streams + (gates[..., None] * output[:, :, None]).reshape(streams.shape)


def finish(weights: Any, streams: Array, count: int, context: Context) -> Array:
    """Reads the streams once more, for the output matrix."""
    return _read(weights, norm_each(weights.norm, streams, count), count, context)


def norm_each(norm: RMSNorm, streams: Array, count: int) -> Array:
    """Normalizes each stream of [sequence, token, stream * emb] by itself, with its own part of the norm's gains."""
    gains = norm.scale[...].reshape(count, -1)
    return rms_norm(apart(streams, count), gains, norm.offset, norm.epsilon).reshape(streams.shape)


def apart(streams: Array, count: int) -> Array:
    """Reshapes [sequence, token, stream * emb] to [sequence, token, stream, emb]."""
    return streams.reshape(*streams.shape[:2], count, -1)


def _read(weights: Any, normed: Array, count: int, context: Context) -> Array:
    narrow = jax.nn.silu(weights.read_down(normed, context).astype(jnp.float32) / count).astype(normed.dtype)
    gates = jax.nn.sigmoid(weights.read_up(narrow, context).astype(jnp.float32))
    return apart(gates * normed, count).mean(2).astype(normed.dtype)
