"""Causal attention, and the selection of its kernel.

Every kernel takes query [batch, token, head, dim], already scaled, key and value [batch, token, kv head, dim], and
segments [batch, token] or None. A token attends to itself and to earlier tokens of its segment, `window` tokens at
most. Values may be narrower than keys, except for cuDNN. All other kernels also take `sinks` [head] in float32: one
more logit in each softmax, which has no value.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from maxtext.kernels import transformer_engine
from maxtext.kernels.blocked_attention import MASKED, blocked, visible, visible_from
from maxtext.kernels.max_logits import max_logits
from maxtext.kernels.target import Target
from maxtext.layers.attention.kernels import WIDEST_TOKAMAX_HEAD
from maxtext.parallel import context

QUERY_BLOCK = 256


def attend(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    cap: float | None,
    target: Target,
    sinks: Array | None = None,
) -> Array:
    """Returns the attention output [batch, token, head, value dim], computed by the target's kernel on its mesh.

    `cap` soft-caps the logits as cap * tanh(logits / cap).
    """
    kernel = partial(_select_kernel(target, query.shape[-1]), cap=cap)
    return _run_sharded(kernel, query, key, value, segments, window, target, sinks)


def largest_scores(
    query: Array, key: Array, value: Array, segments: Array | None, window: int | None, target: Target
) -> Array:
    """Returns each query's largest attention logit as [batch, token, head], with no gradient.

    Tokamax's forward kernel already computes them, and XLA runs it once for both uses.
    """
    kernel: Any = max_logits
    if _select_kernel(target, query.shape[-1]) is _tokamax:
        kernel = partial(_tokamax, cap=None, return_max_logits=True)
    query, key, value = jax.lax.stop_gradient((query, key, value))
    return _run_sharded(kernel, query, key, value, segments, window, target)[..., 0]


def _run_sharded(
    kernel: Callable[..., Array],
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    target: Target,
    sinks: Array | None = None,
) -> Array:
    """Runs `kernel` in a shard_map, with the collectives that context parallelism needs around it."""
    rules, strategy = target.rules, target.tuning.context
    kernel = partial(kernel, window=window if window and window < query.shape[1] else None)

    def per_device(query: Array, key: Array, value: Array, segments: Array | None, sinks: Array | None) -> Array:
        bound = partial(kernel, segments=segments)
        if sinks is not None:
            local_sinks = (
                context.local_entry(sinks.reshape(rules.size(("context",)), -1)) if strategy == "ulysses" else sinks
            )
            bound = partial(bound, sinks=local_sinks)
        if "gather" in strategy:
            return context.with_all_keys(bound, strategy.startswith("balanced"), query, key, value)
        return context.on_whole_sequences(bound, query, key, value) if strategy else bound(query, key, value)

    # Where devices outnumber the KV heads, each KV head is replicated on several of them.
    head_axes = rules.tensor + rules.axes("context") if strategy == "ulysses" else rules.tensor
    head_shards = rules.size(head_axes)
    copies = head_shards // math.gcd(head_shards, key.shape[2])
    if copies > 1:
        key, value = (jnp.repeat(x, copies, axis=2) for x in (key, value))
    specs = [rules.wide, rules.wide, rules.wide, PartitionSpec(rules.batch), PartitionSpec(rules.tensor)]
    return rules.shard_map(per_device, specs, rules.wide)(query, key, value, segments, sinks)


def _select_kernel(target: Target, head_dim: int) -> Callable[..., Array]:
    """Returns the attention kernel that the target's tuning names."""
    tuning = target.tuning
    if tuning.attention == "tokamax" and head_dim > WIDEST_TOKAMAX_HEAD:  # The run's remarks say so.
        tuning = replace(tuning, attention="blocked")
    if tuning.splash:
        from maxtext.kernels.splash_attention import splash  # Pallas is slow to import.

        return partial(splash, tiles=tuning.splash, interpret=tuning.platform != "tpu")
    if tuning.attention == "tokamax":
        return _tokamax
    if tuning.attention.startswith("cudnn") and target.stand_ins:
        return partial(cudnn_stand_in, with_mask=tuning.attention == "cudnn")
    if tuning.attention == "cudnn_te":
        return partial(transformer_engine.attention, max_segments=tuning.max_segments)
    if "gather" in tuning.context:
        return partial(sharded_queries, query_block=None if tuning.attention == "dot_product" else QUERY_BLOCK)
    kernels: dict[str, Callable[..., Array]] = {"cudnn": cudnn, "blocked": blocked, "dot_product": dot_product}
    return kernels[tuning.attention]


def _tokamax(query: Array, key: Array, value: Array, order: np.ndarray | None = None, **options: Any) -> Array:
    from maxtext.kernels import tokamax_gpu  # It is slow to import, and only the cuda extra has it.

    return tokamax_gpu.attention(
        query, key, value, positions=None if order is None else context.local_entry(order), **options
    )


def dot_product(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    cap: float | None,
    sinks: Array | None = None,
) -> Array:
    """Computes every logit and then masks. This is the reference implementation."""
    everything = slice(0, key.shape[1])
    return checkpoint_name(
        masked(query, key, value, visible(everything, everything, segments, window), cap, sinks), "context"
    )


def sharded_queries(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    cap: float | None,
    order: np.ndarray,
    query_block: int | None,
    sinks: Array | None = None,
) -> Array:
    """Computes attention for one device's queries inside `context.with_all_keys`.

    `order` [device, query] holds the queries' positions. Masked logits are computed too, `query_block` queries at a
    time.
    """

    @jax.checkpoint
    def one_query(item: tuple[Array, Array]) -> Array:
        query, position = item
        mask = visible_from(position, key.shape[1], segments, window)
        return masked(query[:, None], key, value, mask[:, None], cap, sinks)[:, 0]

    size = min(query_block or order.shape[1], order.shape[1])
    output = jax.lax.map(one_query, (query.swapaxes(0, 1), context.local_entry(order)), batch_size=size)
    return checkpoint_name(output.swapaxes(0, 1), "context")


def masked(query: Array, key: Array, value: Array, mask: Array, cap: float | None, sinks: Array | None = None) -> Array:
    """Computes attention under an explicit boolean mask [batch or 1, query, key]."""
    grouped = query.reshape(*query.shape[:2], key.shape[2], -1, key.shape[3])
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, key, preferred_element_type=jnp.float32)
    if cap:
        scores = cap * jnp.tanh(scores / cap)
    scores = jnp.where(mask[:, None, None], scores, MASKED)
    if sinks is not None:
        sink_logits = jnp.broadcast_to(sinks.reshape(*scores.shape[1:3], 1, 1), (*scores.shape[:4], 1))
        scores = jnp.append(scores, sink_logits, axis=4)
    weights = jax.nn.softmax(scores)[..., : key.shape[1]].astype(value.dtype)
    output = jnp.einsum("bhgqk,bkhd->bqhgd", weights, value, preferred_element_type=jnp.float32)
    return output.astype(query.dtype).reshape(*query.shape[:3], -1)


def cudnn(
    query: Array, key: Array, value: Array, segments: Array | None, window: int | None, cap: float | None
) -> Array:
    """Computes attention with cuDNN's fused kernel, through JAX."""
    assert cap is None, "tuning never picks cuDNN with a soft cap"
    # Its softmax statistics cannot be named from here, so `models/remat.py` keeps its results by their primitive.
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=None if segments is None else segments[:, None, :, None] == segments[:, None, None, :],
        scale=1.0,
        is_causal=True,
        local_window_size=(window - 1, 0) if window else None,
        implementation="cudnn",
    )


def cudnn_stand_in(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    cap: float | None,
    with_mask: bool = True,
) -> Array:
    """Makes the compiler hold the same buffers as `cudnn`, forward and backward. The result is not attention."""
    mask = None
    if segments is not None and with_mask:
        mask = (segments[:, :, None] == segments[:, None, :]).astype(query.dtype)
    query, key, value, mask = jax.lax.optimization_barrier((query, key, value, mask))
    output = jnp.tanh(query * (key * value).mean(axis=2, keepdims=True))
    if mask is not None:
        output *= mask.mean(axis=2)[:, :, None, None]
    return checkpoint_name(jax.lax.optimization_barrier(output), "context")
