"""Causal attention.

Every kernel takes query [row, token, head, dim], already scaled, key and value [row, token, kv head, dim], and
segments [row, token] or None. A token sees those before it in its segment, up to `window` with itself. Values may be
narrower than keys, except for cuDNN. All others also take `sinks` [head] in float32: one more score in each softmax,
which has no value.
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
from maxtext.kernels.max_logits import largest_logits
from maxtext.kernels.target import Target
from maxtext.parallel import context
from maxtext.specs.kernels import WIDEST_TOKAMAX_HEAD

QUERIES_AT_ONCE = 256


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
    kernel = partial(_kernel(target, query.shape[-1]), cap=cap)
    return _on_devices(kernel, query, key, value, segments, window, target, sinks)


def largest_scores(
    query: Array, key: Array, value: Array, segments: Array | None, window: int | None, target: Target
) -> Array:
    """[row, token, head], with no gradient. Tokamax's forward kernel has them, and XLA runs it once for both uses."""
    kernel: Any = largest_logits
    if _kernel(target, query.shape[-1]) is _tokamax:
        kernel = partial(_tokamax, cap=None, largest=True)
    query, key, value = jax.lax.stop_gradient((query, key, value))
    return _on_devices(kernel, query, key, value, segments, window, target)[..., 0]


def _on_devices(
    kernel: Callable[..., Array],
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    target: Target,
    sinks: Array | None = None,
) -> Array:
    rules, strategy = target.rules, target.tuning.context
    kernel = partial(kernel, window=window if window and window < query.shape[1] else None)

    def local(query: Array, key: Array, value: Array, segments: Array | None, sinks: Array | None) -> Array:
        mix = partial(kernel, segments=segments)
        if sinks is not None:
            own = context.own(sinks.reshape(rules.size(("context",)), -1)) if strategy == "ulysses" else sinks
            mix = partial(mix, sinks=own)
        if "gather" in strategy:
            return context.with_all_keys(mix, strategy.startswith("balanced"), query, key, value)
        return context.on_whole_rows(mix, query, key, value) if strategy else mix(query, key, value)

    # Where devices outnumber the heads of keys, several hold each.
    ways = rules.size(rules.tensor + rules.axes("context") * (strategy == "ulysses"))
    if (copies := ways // math.gcd(ways, key.shape[2])) > 1:
        key, value = (jnp.repeat(x, copies, axis=2) for x in (key, value))
    specs = [*[rules.wide] * 3, PartitionSpec(rules.batch), PartitionSpec(rules.tensor)]
    return rules.local(local, specs, rules.wide)(query, key, value, segments, sinks)


def _kernel(target: Target, head_dim: int) -> Callable[..., Array]:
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
        return partial(some_queries, at_once=None if tuning.attention == "dot_product" else QUERIES_AT_ONCE)
    kernels: dict[str, Callable[..., Array]] = {"cudnn": cudnn, "blocked": blocked, "dot_product": dot_product}
    return kernels[tuning.attention]


def _tokamax(query: Array, key: Array, value: Array, order: np.ndarray | None = None, **options: Any) -> Array:
    from maxtext.kernels import tokamax_gpu  # It is slow to import, and only the cuda extra has it.

    return tokamax_gpu.attention(query, key, value, places=None if order is None else context.own(order), **options)


def dot_product(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    cap: float | None,
    sinks: Array | None = None,
) -> Array:
    """The plain twin: every score is computed, then masked."""
    everything = slice(0, key.shape[1])
    return checkpoint_name(
        masked(query, key, value, visible(everything, everything, segments, window), cap, sinks), "context"
    )


def some_queries(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    window: int | None,
    cap: float | None,
    order: np.ndarray,
    at_once: int | None,
    sinks: Array | None = None,
) -> Array:
    """For this device's queries of `context.with_all_keys`. It computes masked scores too, a few queries at a time."""

    @jax.checkpoint
    def one(item: tuple[Array, Array]) -> Array:
        query, place = item
        mask = visible_from(place, key.shape[1], segments, window)
        return masked(query[:, None], key, value, mask[:, None], cap, sinks)[:, 0]

    size = min(at_once or order.shape[1], order.shape[1])
    output = jax.lax.map(one, (query.swapaxes(0, 1), context.own(order)), batch_size=size)
    return checkpoint_name(output.swapaxes(0, 1), "context")


def masked(query: Array, key: Array, value: Array, mask: Array, cap: float | None, sinks: Array | None = None) -> Array:
    grouped = query.reshape(*query.shape[:2], key.shape[2], -1, key.shape[3])
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, key, preferred_element_type=jnp.float32)
    if cap:
        scores = cap * jnp.tanh(scores / cap)
    scores = jnp.where(mask[:, None, None], scores, MASKED)
    if sinks is not None:
        scores = jnp.append(
            scores, jnp.broadcast_to(sinks.reshape(*scores.shape[1:3], 1, 1), (*scores.shape[:4], 1)), 4
        )
    weights = jax.nn.softmax(scores)[..., : key.shape[1]].astype(value.dtype)
    output = jnp.einsum("bhgqk,bkhd->bqhgd", weights, value, preferred_element_type=jnp.float32)
    return output.astype(query.dtype).reshape(*query.shape[:3], -1)


def cudnn(
    query: Array, key: Array, value: Array, segments: Array | None, window: int | None, cap: float | None
) -> Array:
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
    """Not attention. It only makes the compiler hold, forward and backward, the buffers that `cudnn` does."""
    mask = (
        None
        if segments is None or not with_mask
        else (segments[:, :, None] == segments[:, None, :]).astype(query.dtype)
    )
    query, key, value, mask = jax.lax.optimization_barrier((query, key, value, mask))
    output = jnp.tanh(query * (key * value).mean(axis=2, keepdims=True))
    if mask is not None:
        output *= mask.mean(axis=2)[:, :, None, None]
    return checkpoint_name(jax.lax.optimization_barrier(output), "context")
