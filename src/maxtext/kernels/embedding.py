"""Looks tokens up in a table that the mesh splits."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from maxtext.parallel.rules import Rules
from maxtext.specs.layout import TOKENS

SMALLEST_BLOCK, LARGEST_BLOCK = 8, 128  # Of sorted tokens whose gradients one matmul adds up.


def embedded(table: Array, tokens: Array, rules: Rules) -> Array:
    """The tokens go to the table's parts, and their rows come back. So the table is never whole on a device.

    The compiler does the same for plain FSDP. It would gather the table over the tensor axes, and the tokens'
    gradients over replicas that add up their own.
    """
    ordered = on_gpus(rules)
    if not rules.tensor and "data" not in rules.mapped:
        uneven = tokens.shape[0] % rules.size(rules.batch) or tokens.shape[1] % rules.size(rules.axes(*TOKENS))
        if not ordered or uneven:
            return table[tokens]  # Tokens split unevenly only in generation, which takes no gradient.
        if rules.mesh.size == 1 or rules.on_device:
            return looked_up(table, tokens)
    stored = rules.weight("the embedding", table.shape, ("vocab", "embed")).spec
    by_row, by_column = ((axes,) if isinstance(axes, str) else axes or () for axes in [*stored, (), ()][:2])
    # Each axis that splits the vocabulary multiplies the rows that travel, so only the tensor axes go on doing so.
    by_row, others = (tuple(axis for axis in by_row if (axis in rules.tensor) == kept) for kept in (True, False))

    def local(tokens: Array, part: Array) -> Array:
        part = lax.all_gather(part, others, tiled=True) if others else part
        rows = lax.all_gather(tokens, by_column) if by_column else tokens
        if by_row:
            rows = lax.all_gather(rows, by_row) - len(part) * lax.axis_index(by_row)
        found = (looked_up if ordered else _rows_or_zeros)(part, rows)
        found = lax.psum_scatter(found, by_row) if by_row else found
        return lax.all_to_all(found, by_column, 0, 3, tiled=True)[0] if by_column else found

    return rules.local(local, [rules.stream, stored], rules.stream)(tokens, table)


def on_gpus(rules: Rules) -> bool:
    return isinstance(rules.mesh, Mesh) and rules.mesh.devices.flat[0].platform == "gpu"


def _rows_or_zeros(table: Array, rows: Array) -> Array:
    return jnp.where(((rows >= 0) & (rows < len(table)))[..., None], table.at[rows].get(mode="clip"), 0)


def looked_up(table: Array, rows: Array) -> Array:
    """These rows of a table, or zeros for those that it lacks. The gradient is added up in a fixed order.

    On a GPU, XLA's own gradient uses atomic adds. Its deterministic forms sort every element, or loop over the tokens.
    """
    return _looked_up(len(table), table, rows)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _looked_up(count: int, table: Array, rows: Array) -> Array:
    return _rows_or_zeros(table, rows)


def segment_sum(values: Array, rows: Array, count: int) -> Array:
    """`jax.ops.segment_sum` of vectors, added in a fixed order.

    Sorting makes a run of each row's values. The last of a run gets its sum, and is the only one that is scattered.
    """
    rows, order = lax.sort_key_val(jnp.where(rows < 0, count, rows).ravel(), jnp.arange(rows.size))
    width = values.shape[-1]
    sums = _running_sums(values.reshape(-1, width).at[order].get(mode="clip").astype(jnp.float32), rows)
    last = (rows != jnp.append(rows[1:], count)) & (rows < count)
    places = jnp.where(last, rows, count + jnp.arange(len(rows)))
    table = jnp.zeros((count, width), values.dtype).at[places]
    return table.add(sums.astype(values.dtype), unique_indices=True, mode="drop")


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


_looked_up.defvjp(
    lambda count, table, rows: (_rows_or_zeros(table, rows), rows),
    lambda count, rows, gradient: (segment_sum(gradient, rows, count), None),
)
