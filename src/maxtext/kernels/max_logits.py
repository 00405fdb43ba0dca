"""Each query's largest attention score, for QK-clip. The arguments are those of an attention kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels.blocked_attention import MASKED, visible_from
from maxtext.parallel import context

QUERIES_AT_ONCE = 256


def largest_logits(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    order: np.ndarray | None = None,
) -> Array:
    """[row, token, head, 1]. `order` is that of `context.with_all_keys`."""

    def one(item: tuple[Array, Array]) -> Array:
        query, place = item
        mask = visible_from(place, key.shape[1], segments, window)
        grouped = query.reshape(len(query), key.shape[2], -1, key.shape[3])
        scores = jnp.einsum("bhgd,bkhd->bhgk", grouped, key, preferred_element_type=jnp.float32)
        return jnp.where(mask[:, None, None], scores, MASKED).max(-1).reshape(len(query), -1, 1)

    places = jnp.arange(query.shape[1]) if order is None else context.own(order)
    found = jax.lax.map(one, (query.swapaxes(0, 1), places), batch_size=min(QUERIES_AT_ONCE, len(places)))
    return found.swapaxes(0, 1)
