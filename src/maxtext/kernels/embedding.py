"""The embedding lookup in a sharded table, with a deterministic gradient on GPUs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from maxtext.parallel.rules import Rules
from maxtext.specs.layout import TOKENS
from maxtext.specs.sharding import Axes

SMALLEST_BLOCK, LARGEST_BLOCK = 8, 128  # The number of sorted tokens whose gradients one matmul adds up.


def embed_tokens(table: Array, tokens: Array, rules: Rules) -> Array:
    """Returns the embeddings [batch, token, emb] of `tokens`, from table [vocab, emb], which is never gathered whole.

    The ids go to the table's shards, and their rows come back. The compiler does the same for plain FSDP. But it would
    gather the table over the tensor axes, and the tokens' gradients over replicas that accumulate their own.
    """
    deterministic = on_gpus(rules)
    if not rules.tensor and "data" not in rules.mapped:
        uneven = tokens.shape[0] % rules.size(rules.batch) or tokens.shape[1] % rules.size(rules.axes(*TOKENS))
        if not deterministic or uneven:
            return table[tokens]  # Tokens split unevenly only in generation, which takes no gradient.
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


def _mesh_axes(spec: PartitionSpec, dim: int) -> Axes:
    """Returns the mesh axes that shard one dimension of an array."""
    axes = spec[dim] if dim < len(spec) else None
    return (axes,) if isinstance(axes, str) else axes or ()


def on_gpus(rules: Rules) -> bool:
    return isinstance(rules.mesh, Mesh) and rules.mesh.devices.flat[0].platform == "gpu"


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


def segment_sum(values: Array, rows: Array, count: int) -> Array:
    """Computes `jax.ops.segment_sum` of vectors as [count, width], adding them in a fixed order."""
    return added_to_rows(jnp.zeros((count, values.shape[-1]), values.dtype), values, rows)


def added_to_rows(table: Array, values: Array, rows: Array) -> Array:
    """Adds vectors to their rows of table [count, width] in a fixed order. Those of rows out of range are dropped.

    Sorting makes a run of each row's values. The last of a run gets its sum, and is the only one that is scattered.
    """
    count, width = table.shape
    rows, order = lax.sort_key_val(jnp.where(rows < 0, count, rows).ravel(), jnp.arange(rows.size))
    sums = _running_sums(values.reshape(-1, width).at[order].get(mode="clip").astype(jnp.float32), rows)
    last = (rows != jnp.append(rows[1:], count)) & (rows < count)
    places = jnp.where(last, rows, count + jnp.arange(len(rows)))
    return table.at[places].add(sums.astype(table.dtype), unique_indices=True, mode="drop")


def _running_sums(values: Array, rows: Array) -> Array:
    """Returns cumulative sums of vectors, which start again wherever the sorted `rows` change."""
    length, width = values.shape
    size = min(max(width, SMALLEST_BLOCK), LARGEST_BLOCK)  # So that the masks take no more memory than the values.
    blocks = jnp.pad(rows, (0, -length % size), mode="edge").reshape(-1, size)
    values = jnp.pad(values, ((0, -length % size), (0, 0))).reshape(-1, size, width)
    masks = jnp.tril(blocks[:, :, None] == blocks[:, None, :]).astype(jnp.float32)
    sums = jnp.matmul(masks, values, precision=lax.Precision.HIGHEST)
    if len(blocks) > 1:  # A block's first run may have begun in earlier blocks.
        ends = blocks[:-1, -1]
        earlier = jnp.pad(_running_sums(sums[:-1, -1], ends), ((1, 0), (0, 0)))
        sums += jnp.where((blocks == jnp.pad(ends, (1, 0))[:, None])[..., None], earlier[:, None], 0)
    return sums.reshape(-1, width)[:length]


_lookup.defvjp(
    lambda count, table, rows: (_rows_or_zeros(table, rows), rows),
    lambda count, rows, gradient: (segment_sum(gradient, rows, count), None),
)
