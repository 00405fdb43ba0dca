"""`lax.ragged_all_to_all` as JAX documents it, made of collectives that a CPU has, and `lax.empty` at its worst."""

from contextlib import contextmanager
from unittest import mock

import jax.numpy as jnp
from jax import lax


def ragged_all_to_all(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, **among):
    """Sizes that the two ends disagree on, and slices out of range, give NaN: on a device they hang or corrupt."""
    everything = lax.all_gather(operand, **among)
    sources, sizes, targets = (
        lax.all_to_all(table, split_axis=0, concat_axis=0, tiled=True, **among)
        for table in (input_offsets, send_sizes, output_offsets)
    )
    senders = jnp.arange(len(sizes)) // (len(sizes) // len(everything))
    within = jnp.arange(len(output))[:, None] - targets
    hit = (within >= 0) & (within < sizes)
    which = hit.argmax(1)
    rows = everything[senders[which], sources[which] + jnp.take_along_axis(within, which[:, None], 1)[:, 0]]
    right = (sizes == recv_sizes) & (sources >= 0) & (sources + sizes <= len(operand)) & (hit.sum(0) == sizes)
    return jnp.where(right.all() & (hit.sum(1) <= 1).all(), jnp.where(hit.any(1)[:, None], rows, output), jnp.nan)


@contextmanager
def as_on_an_accelerator():
    """Trace inside this. A CPU has no ragged all-to-all, and its new buffers hold zeros."""
    with mock.patch.multiple(
        lax, ragged_all_to_all=ragged_all_to_all, empty=lambda shape, dtype: jnp.full(shape, jnp.nan, dtype)
    ):
        yield
