"""Each query's largest attention logit, for QK-clip."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels.blocked_attention import MASKED, visible_from
from maxtext.parallel import context

QUERY_BLOCK = 256


def max_logits(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    order: np.ndarray | None = None,
) -> Array:
    """Returns each query's largest logit as [batch, token, head, 1]. The arguments are an attention kernel's.

    `order` holds the queries' positions inside `context.with_all_keys`.
    """

    def one_query(item: tuple[Array, Array]) -> Array:
        query, position = item
        mask = visible_from(position, key.shape[1], segments, window)
        grouped = query.reshape(len(query), key.shape[2], -1, key.shape[3])
        scores = jnp.einsum("bhgd,bkhd->bhgk", grouped, key, preferred_element_type=jnp.float32)
        return jnp.where(mask[:, None, None], scores, MASKED).max(-1).reshape(len(query), -1, 1)

    positions = jnp.arange(query.shape[1]) if order is None else context.local_entry(order)
    maxima = jax.lax.map(one_query, (query.swapaxes(0, 1), positions), batch_size=min(QUERY_BLOCK, len(positions)))
    return maxima.swapaxes(0, 1)
