"""Tries attention's kernel on the device: with the job's head sizes, few heads, and sequences of a few tiles."""

import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels import attention
from maxtext.kernels.trial import SEQUENCES, Arrays, Trial, TrialJob, noise, segments_for
from maxtext.specs.layout import TOKENS
from maxtext.specs.model import ModelSpec

AVOID_ATTENTION = {
    "tokamax": "attention=blocked (or attention=cudnn_flash_jax, which is faster, if it takes the model)",
    "blocked": "attention=dot_product",
    "dot_product": "",
}
POINTED_EVERY = 13  # Queries. With more of them, a right kernel's rounding comes near the tolerance.
LONG_SEQUENCES = {"blocked": 1280, "tokamax": 10240}  # These kernels take another path backward at this length.
BEYOND_WINDOW = 384  # Tokens, so that a sequence's longest document outlasts the window.


def attention_trial(job: TrialJob, window: int | None, spec: ModelSpec) -> Trial:
    """Returns the trial for layers with this window. `spec` is the model with those layers' heads."""
    target, layout = job.target, job.layout
    rules, cap, length = target.rules, spec.attention_cap, _attention_length(job, window)
    group, sequences = spec.query_heads // spec.kv_heads, SEQUENCES * rules.size(rules.batch)
    kv_heads = math.gcd(spec.kv_heads, 2 * layout.size(*TOKENS))  # They split over devices as all of them do.
    packed = segments_for(job, length)

    def operands(keys: Iterator[Array]) -> Arrays:
        query, key, value = (
            rules.place(noise(next(keys), (sequences, length, heads, dim)), rules.batch)
            for heads, dim in ((group * kv_heads, spec.head_dim), (kv_heads, spec.head_dim), (kv_heads, spec.value_dim))
        )
        query = _pointed(query / spec.head_dim**0.5, jnp.repeat(key, group, axis=2), window, cap)
        arrays = jax.tree.map(lambda x: x.astype(spec.dtype), {"query": query, "key": key, "value": value})
        sinks = jnp.linspace(0, math.log(length), group * kv_heads)  # Some take much of the weight, and some little.
        return arrays | ({"sinks": sinks} if spec.attention_options.sinks else {})

    def segments() -> Array | None:
        return None if packed is None else jnp.tile(packed, (sequences // SEQUENCES, 1))

    def unpadded(output: Array) -> Array:
        """Zeroes the output on padding, where it may hold anything finite."""
        return output if packed is None else output * (segments() != 0)[:, :, None, None]  # type: ignore[index]

    def kernel(query: Array, key: Array, value: Array, sinks: Array | None = None) -> Array:
        return unpadded(attention.attend(query, key, value, segments(), window, cap, target, sinks))

    def reference(query: Array, key: Array, value: Array, sinks: Array | None = None) -> Array:
        plain = rules.per_device(jax.vmap(partial(_reference_attention, window=window, cap=cap)))
        sinks = jnp.broadcast_to(-jnp.inf if sinks is None else sinks, (sequences, query.shape[2]))
        return unpadded(
            plain(query, key, value, jnp.ones((sequences, length)) if packed is None else segments(), sinks)
        )

    name = f"{target.tuning.attention} attention on {length}{'' if packed is None else ' packed'} tokens"
    name += f", window of {window}" if window else ""
    if (spec.kv_heads, spec.head_dim) != (job.spec.kv_heads, job.spec.head_dim):
        name += f", {spec.kv_heads} key heads of {spec.head_dim}"
    return Trial(name, AVOID_ATTENTION.get(target.tuning.attention, "attention=blocked"), operands, kernel, reference)


def _attention_length(job: TrialJob, window: int | None) -> int:
    tuning, layout = job.tuning, job.layout
    tile = tuning.splash.multiple if tuning.splash else 128 if tuning.platform == "cpu" else 512
    unit = math.lcm(tile * (layout.size("context") if "gather" in tuning.context else 1), 2 * layout.size(*TOKENS))
    wanted = max(3 * tile, LONG_SEQUENCES.get(tuning.attention, 0), (window or 0) + BEYOND_WINDOW)
    return min(-(-wanted // unit) * unit, job.config.max_target_length)


def _pointed(query: Array, key: Array, window: int | None, cap: float | None) -> Array:
    """Makes some queries favour a key at an edge of the mask, as one key among thousands would not show otherwise.

    Those are the next token's, and the two on either side of the window's end. Others score two keys beyond the cap.
    """
    strong = math.log(query.shape[1])
    scores = [{-1: strong}, {window - 1: strong} if window else {}, {window: strong} if window else {}]
    scores.append({0: 1.3 * cap, 1: 1.2 * cap} if cap else {})  # Each is by the distance to the key.
    for turn, by_distance in enumerate(scores):
        chosen = jnp.arange(query.shape[1])[:, None, None] % POINTED_EVERY == turn
        for distance, score in by_distance.items():
            query += jnp.where(chosen, score / query.shape[-1] * jnp.roll(key, distance, axis=1), 0)
    return query


def _reference_attention(
    query: Array, key: Array, value: Array, segments: Array, sinks: Array, window: int | None, cap: float | None
) -> Array:
    """Computes one sequence by the definition, a few queries at a time. It shares no code with the kernels."""
    places = jnp.arange(len(query))

    @jax.checkpoint
    def one_token(item: tuple[Array, Array]) -> Array:
        heads, place = item
        scores = jnp.einsum("hgd,khd->hgk", heads.reshape(key.shape[1], -1, key.shape[2]), key)
        seen = (places <= place) & (places > place - (window or len(places))) & (segments == segments[place])
        scores = jnp.where(seen, cap * jnp.tanh(scores / cap) if cap else scores, -jnp.inf)
        weights = jax.nn.softmax(jnp.append(scores, sinks.reshape(key.shape[1], -1, 1), axis=2))[..., :-1]
        return jnp.einsum("hgk,khd->hgd", weights, value).reshape(len(heads), -1)

    return jax.lax.map(one_token, (query, places), batch_size=math.gcd(len(query), 256))
