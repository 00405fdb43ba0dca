"""JAX's Splash attention, a Pallas kernel for TPUs. Elsewhere it runs in interpret mode, slowly, for checking."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as library

from maxtext.parallel import context
from maxtext.specs.tuning import SplashTiles


def splash(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    cap: float | None,
    tiles: SplashTiles,
    interpret: bool,
    order: np.ndarray | None = None,
    sinks: Array | None = None,
) -> Array:
    """With the `order` of `context.with_all_keys`, the queries are this device's part of the row."""
    length, heads = query.shape[1:3]

    def pad(x: Array) -> Array:
        """After every real token, so that none of them sees it."""
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % tiles.multiple)] + [(0, 0)] * (x.ndim - 2))

    if order is None:
        places = np.arange(pad(query).shape[1], dtype=np.int32)[None]
    else:
        places = np.pad(order, ((0, 0), (0, -length % tiles.multiple)), "edge")
    shape = places.size, pad(key).shape[1]
    mask = library.LocalMask(shape, (window - 1, 0), offset=0) if window else library.CausalMask(shape)
    mask.q_sequence = places.ravel()
    options: dict[str, Any] = {name: library.QKVLayout[layout.upper()] for name, layout in tiles.layouts}
    options |= dict(tiles.sizes)
    kernel = library.make_splash_mha(
        library.MultiHeadMask([mask] * heads),
        block_sizes=library.BlockSizes(**options, use_fused_bwd_kernel=tiles.fused_backward),
        attn_logits_soft_cap=cap,
        residual_checkpoint_name="context",
        head_shards=1,
        q_seq_shards=len(places),
        interpret=interpret,
    )

    def own_part(table: Array) -> Array:
        """The kernel's tables are [query] or [head, block of queries, block of keys]."""
        return context.own(jnp.stack(jnp.split(table, len(places), axis=min(table.ndim - 1, 1))))

    kernel = kernel if order is None else jax.tree.map(own_part, kernel)
    ids = None
    if segments is not None:
        ids = library.SegmentIds(pad(segments if order is None else segments[:, context.own(order)]), pad(segments))
    one_row = kernel if sinks is None else partial(kernel, sinks=sinks)
    output = jax.vmap(one_row)(*(pad(x).swapaxes(1, 2) for x in (query, key, value)), ids)
    return output.swapaxes(1, 2)[:, :length]
