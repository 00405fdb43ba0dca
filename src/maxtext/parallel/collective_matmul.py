"""The tensor axes' gather and scatter as rings, so that each piece travels while another is multiplied.

Both run inside a shard_map, on x [batch, token, features]. Each is the other's transpose, so gradients overlap as well.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from maxtext.specs.sharding import Axes

Matmul = Callable[[Array, Array], Array]


def gather_and_multiply(matmul: Matmul, axes: Axes, x: Array, *weights: Array) -> Sequence[Array]:
    """All-gathers the tokens of x in a ring, and returns them times each of this device's weight shards."""
    count, index = lax.axis_size(axes), lax.axis_index(axes)
    outputs = [jnp.zeros((len(x), count, x.shape[1], weight.shape[1]), x.dtype) for weight in weights]
    for hop in range(count):
        x = _send_to_next(x, axes) if hop else x
        outputs = [
            lax.dynamic_update_index_in_dim(output, matmul(x, weight), (index - hop) % count, 1)
            for output, weight in zip(outputs, weights, strict=True)
        ]
    return [output.reshape(len(x), -1, output.shape[-1]) for output in outputs]


def multiply_and_scatter(matmul: Matmul, axes: Axes, x: Array, weight: Array) -> Array:
    """Multiplies x by this device's weight shard, and reduce-scatters the result over tokens in a ring."""
    count, index = lax.axis_size(axes), lax.axis_index(axes)
    pieces = x.reshape(len(x), count, -1, x.shape[-1])

    def term(hop: int) -> Array:
        return matmul(lax.dynamic_index_in_dim(pieces, (index - hop - 1) % count, 1, keepdims=False), weight)

    total = term(0)
    for hop in range(1, count):
        # Without the barrier the sum is fused into the matmul, which then waits for the transfer.
        total = jnp.add(*lax.optimization_barrier((_send_to_next(total, axes), term(hop))))
    return total


def _send_to_next(x: Array, axes: Axes) -> Array:
    count = lax.axis_size(axes)
    return lax.ppermute(x, axes, [(device, (device + 1) % count) for device in range(count)])
