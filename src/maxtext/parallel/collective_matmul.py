"""The tensor axes' gather and scatter as rings, so that each piece travels while another is multiplied.

Both run inside a shard_map, on x [row, token, features]. Each is the other's transpose, so gradients overlap as well.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from maxtext.parallel.rules import Axes

Product = Callable[[Array, Array], Array]


def gather_and_multiply(product: Product, axes: Axes, x: Array, *weights: Array) -> Sequence[Array]:
    """All devices' tokens times each of this device's weights."""
    count, index = lax.axis_size(axes), lax.axis_index(axes)
    outputs = [jnp.zeros((len(x), count, x.shape[1], weight.shape[1]), x.dtype) for weight in weights]
    for hop in range(count):
        x = _passed_on(x, axes) if hop else x
        outputs = [
            lax.dynamic_update_index_in_dim(output, product(x, weight), (index - hop) % count, 1)
            for output, weight in zip(outputs, weights, strict=True)
        ]
    return [output.reshape(len(x), -1, output.shape[-1]) for output in outputs]


def multiply_and_scatter(product: Product, axes: Axes, x: Array, weight: Array) -> Array:
    """This device's tokens of the sum of all devices' products."""
    count, index = lax.axis_size(axes), lax.axis_index(axes)
    pieces = x.reshape(len(x), count, -1, x.shape[-1])

    def term(hop: int) -> Array:
        return product(lax.dynamic_index_in_dim(pieces, (index - hop - 1) % count, 1, keepdims=False), weight)

    total = term(0)
    for hop in range(1, count):
        # Without the barrier the sum is fused into the product, which then waits for the transfer.
        total = jnp.add(*lax.optimization_barrier((_passed_on(total, axes), term(hop))))
    return total


def _passed_on(x: Array, axes: Axes) -> Array:
    count = lax.axis_size(axes)
    return lax.ppermute(x, axes, [(device, (device + 1) % count) for device in range(count)])
