"""JAX's Splash attention, a Pallas kernel for TPUs. Elsewhere it runs in interpret mode, slowly, for checking."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as library

from maxtext.parallel import context
from maxtext.specs.kernels import SplashTiles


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
    """Computes causal attention with Splash. `attention.py` describes the arguments.

    With the `order` of `context.with_all_keys`, the queries are this device's part of the sequence.
    """
    length, heads = query.shape[1:3]

    def pad(x: Array) -> Array:
        """Pads to whole tiles after the last real token, so that causality hides the padding."""
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % tiles.multiple)] + [(0, 0)] * (x.ndim - 2))

    if order is None:
        positions = np.arange(pad(query).shape[1], dtype=np.int32)[None]
    else:
        positions = np.pad(order, ((0, 0), (0, -length % tiles.multiple)), "edge")
    shape = positions.size, pad(key).shape[1]
    mask = library.LocalMask(shape, (window - 1, 0), offset=0) if window else library.CausalMask(shape)
    mask.q_sequence = positions.ravel()
    options: dict[str, Any] = {name: library.QKVLayout[layout.upper()] for name, layout in tiles.layouts}
    options |= dict(tiles.sizes)
    kernel = library.make_splash_mha(
        library.MultiHeadMask([mask] * heads),
        block_sizes=library.BlockSizes(**options, use_fused_bwd_kernel=tiles.fused_backward),
        attn_logits_soft_cap=cap,
        residual_checkpoint_name="context",
        head_shards=1,
        q_seq_shards=len(positions),
        interpret=interpret,
    )

    def local_part(table: Array) -> Array:
        """Returns this device's part of a mask table, which is [query] or [head, query block, key block]."""
        return context.local_entry(jnp.stack(jnp.split(table, len(positions), axis=min(table.ndim - 1, 1))))

    kernel = kernel if order is None else jax.tree.map(local_part, kernel)
    ids = None
    if segments is not None:
        ids = library.SegmentIds(
            pad(segments if order is None else segments[:, context.local_entry(order)]), pad(segments)
        )
    one_sequence = kernel if sinks is None else partial(kernel, sinks=sinks)
    output = jax.vmap(one_sequence)(*(pad(x).swapaxes(1, 2) for x in (query, key, value)), ids)
    return output.swapaxes(1, 2)[:, :length]
