"""`lax.ragged_all_to_all` as JAX documents it, made of collectives that a CPU has."""

import jax.numpy as jnp
from jax import lax


def ragged_all_to_all(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name):
    """Sizes that the two ends disagree on, and slices out of range, give NaN: on a device they hang or corrupt."""
    devices = lax.axis_size(axis_name)
    everything = lax.all_gather(operand, axis_name)
    sources, sizes, targets = (
        lax.all_to_all(table, axis_name, 0, 0, tiled=True) for table in (input_offsets, send_sizes, output_offsets)
    )
    senders = jnp.arange(len(sizes)) // (len(sizes) // devices)
    within = jnp.arange(len(output))[:, None] - targets
    hit = (within >= 0) & (within < sizes)
    which = hit.argmax(1)
    rows = everything[senders[which], sources[which] + jnp.take_along_axis(within, which[:, None], 1)[:, 0]]
    right = (sizes == recv_sizes) & (sources >= 0) & (sources + sizes <= len(operand)) & (hit.sum(0) == sizes)
    return jnp.where(right.all() & (hit.sum(1) <= 1).all(), jnp.where(hit.any(1)[:, None], rows, output), jnp.nan)
