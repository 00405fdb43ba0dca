"""The forward pass of the n-gram embeddings."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxtext.kernels.sharded_table import look_up
from maxtext.layers import ops
from maxtext.layers.gated_residual.forward import apart, norm_each
from maxtext.layers.ngram.hashing import hashed
from maxtext.layers.ngram.keys import NgramSpec
from maxtext.models.context import Context

SMALLEST_SCORE = 1e-6  # Keeps the gradient of the square root finite.


def add_ngrams(ngram: NgramSpec, weights: Any, streams: Array, count: int, context: Context) -> Array:
    """Adds the n-grams' value to each of the `count` streams, as far as the stream agrees with its key."""
    rows = hashed(ngram, _history(ngram, context))
    embedded = look_up(weights.table[...], ngram.offsets, rows, streams.dtype, context.target.rules)
    embedded = embedded.reshape(*streams.shape[:2], ngram.width)

    keys = apart(norm_each(weights.key_norm, weights.key(embedded, context), count), count)
    queries = apart(norm_each(weights.query_norm, streams, count), count)
    scores = (queries.astype(jnp.float32) * keys).sum(-1, keepdims=True) * keys.shape[-1] ** -0.5
    gates = jax.nn.sigmoid(jnp.sign(scores) * jnp.sqrt(jnp.maximum(jnp.abs(scores), SMALLEST_SCORE)))
    values = (gates * weights.value(embedded, context)[:, :, None]).reshape(streams.shape).astype(streams.dtype)

    earlier = ops.delayed(norm_each(weights.conv_norm, values, count), ngram.reach, context, "conv")
    taps = weights.conv[...].astype(jnp.float32)
    convolved = sum(each * taps[:, 0, -1 - back] for back, each in enumerate(earlier[:: ngram.longest]))
    return streams + (values + jax.nn.silu(convolved))


def _history(ngram: NgramSpec, context: Context) -> list[Array]:
    """Returns the tokens, then those 1, 2, ... earlier. All before a document's start or an EOS count as EOS."""
    # With 1 added to the other ids, an EOS looks like the zeros before a document.
    marked = jnp.where(context.tokens == ngram.eos, 0, context.tokens.astype(jnp.int32) + 1)
    history, ended = [context.tokens], jnp.zeros(marked.shape, bool)
    for earlier in ops.delayed(marked, ngram.longest - 1, context, "tokens")[1:]:
        ended |= earlier == 0
        history.append(jnp.where(ended, ngram.eos, earlier - 1))
    return history
