"""JAX's Splash attention, a Pallas kernel for TPUs. Elsewhere it runs in interpret mode, slowly, for checking."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as library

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
) -> Array:
    length, heads = query.shape[1:3]
    padding = -length % tiles.multiple  # After every real token, so that none of them sees it.
    shape = (length + padding,) * 2
    mask = library.LocalMask(shape, (window - 1, 0), offset=0) if window else library.CausalMask(shape)
    options: dict[str, Any] = {name: library.QKVLayout[layout.upper()] for name, layout in tiles.layouts}
    options |= dict(tiles.sizes)
    kernel = library.make_splash_mha(
        library.MultiHeadMask([mask] * heads),
        block_sizes=library.BlockSizes(**options, use_fused_bwd_kernel=tiles.fused_backward),
        attn_logits_soft_cap=cap,
        residual_checkpoint_name="context",
        head_shards=1,
        q_seq_shards=1,
        interpret=interpret,
    )

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, padding)] + [(0, 0)] * (x.ndim - 2))

    ids = None if segments is None else library.SegmentIds(pad(segments), pad(segments))
    output = jax.vmap(kernel)(*(pad(x).swapaxes(1, 2) for x in (query, key, value)), ids)
    return output.swapaxes(1, 2)[:, :length]
