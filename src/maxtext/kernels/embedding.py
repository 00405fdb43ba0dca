"""The embedding lookup in a sharded table, with a deterministic gradient on GPUs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from maxtext.kernels.segment_sum import on_gpus, segment_sum
from maxtext.parallel.rules import Rules
from maxtext.specs.layout import TOKENS
from maxtext.specs.sharding import Axes


def embed_tokens(table: Array, tokens: Array, rules: Rules) -> Array:
    """Returns the embeddings [batch, token, emb] of `tokens`, from table [vocab, emb], which is never gathered whole.

    The ids go to the table's shards, and their rows come back. The compiler does the same for plain FSDP. But it would
    gather the table over the tensor axes, and the tokens' gradients over replicas that accumulate their own.
    """
    deterministic = on_gpus(rules)
    if not rules.tensor and "data" not in rules.mapped:
        if not deterministic or not splits_evenly(tokens, rules):
            return table[tokens]
        if rules.mesh.size == 1 or rules.on_device:
            return lookup(table, tokens)
    stored = rules.weight("the embedding", table.shape, ("vocab", "embed")).spec
    vocab_axes, embed_axes = _mesh_axes(stored, 0), _mesh_axes(stored, 1)
    # Each axis that splits the vocabulary multiplies the rows that travel, so only the tensor axes go on doing so.
    gathered_axes = tuple(axis for axis in vocab_axes if axis not in rules.tensor)
    vocab_axes = tuple(axis for axis in vocab_axes if axis in rules.tensor)

    def per_device(tokens: Array, shard: Array) -> Array:
        shard = lax.all_gather(shard, gathered_axes, tiled=True) if gathered_axes else shard
        rows = lax.all_gather(tokens, embed_axes) if embed_axes else tokens
        if vocab_axes:
            rows = lax.all_gather(rows, vocab_axes) - len(shard) * lax.axis_index(vocab_axes)
        vectors = (lookup if deterministic else _rows_or_zeros)(shard, rows)
        vectors = lax.psum_scatter(vectors, vocab_axes) if vocab_axes else vectors
        return lax.all_to_all(vectors, embed_axes, 0, 3, tiled=True)[0] if embed_axes else vectors

    return rules.shard_map(per_device, [rules.stream, stored], rules.stream)(tokens, table)


def splits_evenly(tokens: Array, rules: Rules) -> bool:
    """Returns whether all devices get equal shares of [sequence, token, ...]. Only in generation may they not."""
    return not (tokens.shape[0] % rules.size(rules.batch) or tokens.shape[1] % rules.size(rules.axes(*TOKENS)))


def _mesh_axes(spec: PartitionSpec, dim: int) -> Axes:
    """Returns the mesh axes that shard one dimension of an array."""
    axes = spec[dim] if dim < len(spec) else None
    return (axes,) if isinstance(axes, str) else axes or ()


def _rows_or_zeros(table: Array, rows: Array) -> Array:
    return jnp.where(((rows >= 0) & (rows < len(table)))[..., None], table.at[rows].get(mode="clip"), 0)


def lookup(table: Array, rows: Array) -> Array:
    """Returns table[rows], with zeros for indices out of range. The gradient is summed in a fixed order.

    On a GPU, XLA's own gradient uses atomic adds. Its deterministic forms sort every element, or loop over the tokens.
    """
    return _lookup(len(table), table, rows)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _lookup(count: int, table: Array, rows: Array) -> Array:
    return _rows_or_zeros(table, rows)


_lookup.defvjp(
    lambda count, table, rows: (_rows_or_zeros(table, rows), rows),
    lambda count, rows, gradient: (segment_sum(gradient, rows, count), None),
)
