"""Tokamax's kernel for the delta rule, for TPU v6e and later.

The kernel divides by the decay across each block of 16 tokens, and so holds only while their log decays sum to more
than about -70. Below that it loses gradients to underflow, and then gives NaN. Our decays have no bound, and pass that
one at initialisation. So each token is followed by a spacer that reads and writes nothing, and a log decay is raised to
FLOOR. Of a block's 8 tokens, the first one's decay does not count, which leaves room for one more between documents.
"""

import jax.numpy as jnp
from jax import Array

from maxtext.layers.delta_rule.kernels import TOKAMAX_CHUNK

FLOOR = -8.0  # It keeps 0.0003 of the state: a twelfth of bfloat16's rounding.
TOKENS_PER_BLOCK = 8


def tokamax_delta_rule(
    query: Array, key: Array, value: Array, log_decay: Array, beta: Array, starts: Array | None
) -> Array:
    """Applies the delta rule with Tokamax's kernel. `delta_rule.py` describes the arguments.

    `starts` [batch, token] marks the tokens that start a document, whose log decays must be FLOOR or less.
    """
    from tokamax.ops.tpu import KimiDeltaAttention, KimiDeltaAttentionConfig  # Optional, and slow to import.

    batch, length, heads, _ = key.shape
    padding = -length % (TOKAMAX_CHUNK // 2)

    def spaced(x: Array, spacer: Array | float = 0) -> Array:
        """Inserts a spacer after each token, and returns [head, batch, token or spacer, dim]."""
        x = jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))).transpose(2, 0, 1, 3)
        return jnp.stack([x, jnp.full_like(x, spacer)], 3).reshape(heads, batch, -1, x.shape[-1])

    between: Array | float = 0
    if starts is not None:
        ends = jnp.pad(starts[:, 1:], ((0, 0), (0, padding + 1))).reshape(batch, -1, TOKENS_PER_BLOCK)
        between = jnp.where(ends & (ends.cumsum(-1) == 1), FLOOR, 0).reshape(batch, -1, 1)

    # The choice of this kernel has checked the chip.
    # Without a config, each direction warns that it was not autotuned.
    options = {"config": KimiDeltaAttentionConfig(chunk_size=TOKAMAX_CHUNK), "bypass_device_check": True}
    kernel = KimiDeltaAttention(**options, vjp=KimiDeltaAttention().vjp.replace(**options))
    gate = spaced(jnp.maximum(log_decay, FLOOR), between)
    output, _ = kernel(spaced(query), spaced(key), spaced(value), gate, spaced(beta)[..., 0], scale=1.0)
    return output[:, :, : 2 * length : 2].transpose(1, 2, 0, 3).astype(jnp.float32)
