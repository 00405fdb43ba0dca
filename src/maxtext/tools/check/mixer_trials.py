"""Trials of attention and the delta rule: the job's head sizes, with few heads and rows of a few tiles."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels import attention, delta_rule
from maxtext.layers.delta_rule.keys import DeltaSpec
from maxtext.specs.layout import TOKENS
from maxtext.specs.model import ModelSpec
from maxtext.specs.tuning import Tuning
from maxtext.tools.check.comparison import Arrays, Trial, noise
from maxtext.trainers.pre_train.program import Program

AVOID_ATTENTION = {
    "tokamax": "attention=blocked (or attention=cudnn_flash_jax, which is faster, if it takes the model)",
    "blocked": "attention=dot_product",
    "dot_product": "",
}
ROWS = 2  # Of each device. `documents` packs them differently.
POINTED_EVERY = 13  # Queries. With more of them, a right kernel's rounding comes near the tolerance.
LONG_ROWS = {"blocked": 1280, "tokamax": 10240}  # These kernels take another path backward in rows as long as this.
BEYOND_WINDOW = 384  # Tokens, so that a row's longest document outlasts the window.


def documents(length: int, most: int) -> np.ndarray:
    """Segments for two rows: one long document between short ones and before padding, and several uneven ones."""
    short = min(length // 8, 128)
    starts = [[short, 1, length - short], [length // 2, length // 5 + 3, length // 2 + 1, length - length // 7]]
    kept = slice(most - 1 if most > 0 else None)
    segments = np.array([1 + np.searchsorted(sorted({*row[kept]} - {0}), range(length), "right") for row in starts])
    segments[0, length - short // 3 :] = 0
    return segments.astype(np.int32)


def attention_trial(program: Program, window: int | None, sized: ModelSpec | None = None) -> Trial:
    """`sized` is the model as a layer with heads of its own sees it."""
    spec, target, layout = sized or program.spec, program.model.target, program.layout
    rules, cap, length = target.rules, spec.attention_cap, _attention_length(program, window)
    group, rows = spec.query_heads // spec.kv_heads, ROWS * rules.size(rules.batch)
    kv_heads = math.gcd(spec.kv_heads, 2 * layout.size(*TOKENS))  # They split over devices as all of them do.
    packed = documents(length, program.config.max_segments_per_seq) if program.config.packed else None

    def operands(keys: Iterator[Array]) -> Arrays:
        query, key, value = (
            rules.place(noise(next(keys), (rows, length, heads, dim)), rules.batch)
            for heads, dim in ((group * kv_heads, spec.head_dim), (kv_heads, spec.head_dim), (kv_heads, spec.value_dim))
        )
        query = _pointed(query / spec.head_dim**0.5, jnp.repeat(key, group, axis=2), window, cap)
        arrays = jax.tree.map(lambda x: x.astype(spec.dtype), {"query": query, "key": key, "value": value})
        sinks = jnp.linspace(0, math.log(length), group * kv_heads)  # Some take much of the weight, and some little.
        return arrays | ({"sinks": sinks} if spec.attention_options.sinks else {})

    def segments() -> Array | None:
        return None if packed is None else jnp.tile(packed, (rows // ROWS, 1))

    def unpadded(output: Array) -> Array:
        """Padding may hold anything finite."""
        return output if packed is None else output * (segments() != 0)[:, :, None, None]  # type: ignore[index]

    def kernel(query: Array, key: Array, value: Array, sinks: Array | None = None) -> Array:
        return unpadded(attention.attend(query, key, value, segments(), window, cap, target, sinks))

    def reference(query: Array, key: Array, value: Array, sinks: Array | None = None) -> Array:
        plain = rules.per_device(jax.vmap(partial(_attention_of_row, window=window, cap=cap)))
        sinks = jnp.broadcast_to(-jnp.inf if sinks is None else sinks, (rows, query.shape[2]))
        return unpadded(plain(query, key, value, jnp.ones((rows, length)) if packed is None else segments(), sinks))

    name = f"{target.tuning.attention} attention on {length}{'' if packed is None else ' packed'} tokens"
    name += f", window of {window}" if window else ""
    return Trial(name, AVOID_ATTENTION.get(target.tuning.attention, "attention=blocked"), operands, kernel, reference)


def _attention_length(program: Program, window: int | None) -> int:
    tuning, layout = program.tuning, program.layout
    tile = tuning.splash.multiple if tuning.splash else 128 if tuning.platform == "cpu" else 512
    unit = math.lcm(tile * (layout.size("context") if "gather" in tuning.context else 1), 2 * layout.size(*TOKENS))
    wanted = max(3 * tile, LONG_ROWS.get(tuning.attention, 0), (window or 0) + BEYOND_WINDOW)
    return min(-(-wanted // unit) * unit, program.config.max_target_length)


def _pointed(query: Array, key: Array, window: int | None, cap: float | None) -> Array:
    """Among thousands of random keys, one too many or too few would not show. So some queries favour a key at an edge.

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


def _attention_of_row(
    query: Array, key: Array, value: Array, segments: Array, sinks: Array, window: int | None, cap: float | None
) -> Array:
    """The definition, for a few queries at a time. It shares no code with the kernels, so it shares no mistake."""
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


def delta_rule_trial(program: Program, delta: DeltaSpec) -> Trial:
    rules, tuning, dtype = program.model.target.rules, program.tuning, program.spec.dtype
    length = min(program.config.max_target_length, 4 * max(tuning.delta_chunk, 64))
    heads, everywhere = min(delta.heads // program.layout.size(*TOKENS), 2), rules.sharding(rules.mesh.axis_names).spec
    packed = documents(length, program.config.max_segments_per_seq) if program.config.packed else None

    def operands(keys: Iterator[Array]) -> Arrays:
        decays = 1 if delta.scalar_decay else delta.key_dim
        query, key, value, decay, beta = (
            rules.place(noise(next(keys), (ROWS * rules.mesh.size, length, heads, dim)), *everywhere)
            for dim in (delta.key_dim, delta.key_dim, delta.value_dim, decays, 1)
        )
        query, key = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (query, key))
        return {
            "query": (query * delta.key_dim**-0.5).astype(dtype),
            "key": key.astype(dtype),
            "value": value.astype(dtype),
            # Some channels, or heads, remember across chunks, and some forget within a token.
            "log_decay": -jnp.geomspace(1e-3, 16, heads if decays == 1 else decays).reshape(-1, decays)
            * jax.nn.softplus(decay),
            "beta": delta.beta_limit * jax.nn.sigmoid(beta),
        }

    def mixed(chosen: Tuning, query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> Array:
        def on_device(query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> Array:
            segments = None if packed is None else jnp.asarray(packed)
            output = delta_rule.delta_rule(query, key, value, log_decay, beta, segments, chosen)
            return output if packed is None else output * (packed != 0)[:, :, None, None]

        return rules.local(on_device, [everywhere] * 5, everywhere)(query, key, value, log_decay, beta)

    plain = replace(tuning, delta_chunk=1, delta_kernel="chunked")
    size = f"{'gdn' if delta.scalar_decay else 'kda'}_chunk_size"
    avoid = {"tokamax": "use_tokamax_kda=false", "mosaic": f"{size}=128", "chunked": f"{size}=1"}[tuning.delta_kernel]
    return Trial(f"{tuning.delta_kernel} delta rule", avoid, operands, partial(mixed, tuning), partial(mixed, plain))
