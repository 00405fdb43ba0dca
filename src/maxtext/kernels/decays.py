"""The decays of a recurrent state, which the delta rule and Mamba-2 share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels.matmul import exact_matmul

FORGET = -1e4  # A log decay that leaves nothing of the state.
UNDERFLOW = 128  # In float32, exp(-x) is 0 from here on.


def document_starts(segments: Array) -> Array:
    """Returns a mask [batch, token] of the tokens that follow another document."""
    return jnp.diff(segments, axis=1, prepend=segments[:, :1]) != 0


def forgetting(log_decay: Array, starts: Array) -> Array:
    """Returns log decays [batch, token, head, dim] that empty the state at the tokens `starts`."""
    return jnp.where(starts[:, :, None, None], FORGET, log_decay)


def scalar_decays(log_decay: Array) -> tuple[Array, Array, Array]:
    """Returns the decays between a chunk's tokens, from its start and to its end, for log decays [..., token, 1].

    The first is [..., later token, earlier token], and is 1 on and above its diagonal.

    A difference of plain cumulative sums would lose the small decays after a large one. So each log decay is split into
    a coarse part, whose sums float32 holds exactly, and a small remainder.
    """
    size = log_decay.shape[-2]
    earlier = np.tri(size, k=-1, dtype=np.float32)
    log_decay, steps = jnp.maximum(log_decay, -UNDERFLOW), 2 ** (24 - (size - 1).bit_length()) / UNDERFLOW
    coarse = jax.lax.stop_gradient(jnp.round(log_decay * steps) / steps)
    up_to = np.tri(size, dtype=np.float32).T  # A cumsum would take more kernels, the more numbers it adds.
    coarse, fine = (exact_matmul(x[..., 0], up_to)[..., None] for x in (coarse, log_decay - coarse))
    between = jnp.exp(earlier * ((coarse - coarse.mT) + (fine - fine.mT)))
    to_end = jnp.exp(earlier[-1:].T * ((coarse[..., -1:, :] - coarse) + (fine[..., -1:, :] - fine)))
    return between, jnp.exp(coarse + fine), to_end
