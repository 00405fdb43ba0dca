"""Tries compressed attention's kernel on the device, against one softmax over all tokens and entries under a mask."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.kernels.query_blocks import Visible
from maxtext.kernels.trial import SEQUENCES, Arrays, Trial, TrialJob, noise
from maxtext.kernels.window_and_entries import attend
from maxtext.layers.compressed_attention.keys import CompressedSpec
from maxtext.specs.layout import TOKENS
from maxtext.specs.sparse import gathers_entries

LENGTH, ENTRIES = 512, 64
SECOND_DOCUMENT = 301  # The token at which it starts.


def attention_trial(job: TrialJob, layer: CompressedSpec) -> Trial:
    """Returns a trial on short sequences of two documents, which gathers or masks the entries as the job does."""
    target, rules, shards, dim = job.target, job.target.rules, job.layout.size(*TOKENS), job.spec.head_dim
    length, sequences, window = math.lcm(LENGTH, shards), SEQUENCES * rules.size(rules.batch), min(layer.window, LENGTH)
    places = np.arange(length, dtype=np.int32)
    positions = np.where(places < SECOND_DOCUMENT, places, places - SECOND_DOCUMENT)
    distance = places[:, None] - places
    in_window = (distance >= 0) & (distance < window) & (distance <= positions[:, None])
    seen, sees_entry = _seen_entries(job, layer, places * ENTRIES // length)

    def operands(keys: Iterator[Array]) -> Arrays:
        arrays = {"query": noise(next(keys), (sequences, length, 2 * shards, dim)) / dim**0.5}
        arrays["keys"] = noise(next(keys), (sequences, length + sees_entry.shape[1], dim))
        arrays = {name: rules.place(x.astype(job.spec.dtype), rules.batch) for name, x in arrays.items()}
        return arrays | {"sinks": jnp.linspace(0, math.log(window + 1), 2 * shards)}

    def kernel(query: Array, keys: Array, sinks: Array) -> Array:
        own_positions, own_seen = jax.tree.map(lambda x: jnp.broadcast_to(x, (sequences, *x.shape)), (positions, seen))
        tokens = jnp.pad(keys[:, :length], [(0, 0), (window - 1, 0), (0, 0)])
        entries = keys[:, length:] if layer.ratio else None
        return attend(query, tokens, own_positions, entries, own_seen, sinks, target).output

    def reference(query: Array, keys: Array, sinks: Array) -> Array:
        mask = np.concatenate([in_window, sees_entry], axis=1)[:, None]
        logits = jnp.where(mask, jnp.einsum("bqhd,bkd->bqhk", query, keys), -jnp.inf)
        logits = jnp.append(logits, jnp.broadcast_to(sinks[:, None], (*logits.shape[:3], 1)), axis=3)
        return jnp.einsum("bqhk,bkd->bqhd", jax.nn.softmax(logits)[..., :-1], keys)

    return Trial(f"{layer.kind.replace('_', ' ')} on {length} packed tokens", "", operands, kernel, reference)


def _seen_entries(job: TrialJob, layer: CompressedSpec, ends: np.ndarray) -> tuple[Any, np.ndarray]:
    """Returns the entries that each token sees, of those before its end, in the kernel's form and as a mask."""
    back = ends[:, None] - 1 - np.arange(ENTRIES)
    if not layer.ratio:
        return None, back[:, :0] >= 0
    if not layer.indexer:
        return Visible(0 * ends[:, None], ends[:, None]), back >= 0  # type: ignore[arg-type]
    entries = job.config.max_target_length // layer.ratio
    stride = 16 if gathers_entries(entries, layer.indexer.top_k, job.tuning.platform) else 2
    return np.maximum(back[:, ::stride], -1).astype(np.int32), (back >= 0) & (back % stride == 0)
