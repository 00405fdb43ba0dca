"""Tries the lookup in a sharded table on the device, against plain indexing."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from maxtext.kernels.sharded_table import look_up
from maxtext.kernels.trial import Arrays, Trial, TrialJob, batch_shape, noise, stored
from maxtext.specs.sharded_table import AXES

ROWS, COLUMNS, TOKENS = 64, 32, 128  # On each device.


def lookup_trial(job: TrialJob) -> Trial:
    """Returns a trial with two heads. One wants rows from all devices, and the other repeats those of the last."""
    rules, (sequences, length) = job.target.rules, batch_shape(job, TOKENS)
    offsets = (0, ROWS * (rules.mesh.size - 1))

    def rows() -> Array:
        numbers = jnp.arange(sequences * length).reshape(sequences, length)
        return rules.place_stream(jnp.stack([numbers * 37 % (offsets[1] + ROWS), numbers % ROWS], axis=-1))

    def operands(keys: Iterator[Array]) -> Arrays:
        return {"table": stored(job.target, noise(next(keys), (offsets[1] + ROWS, COLUMNS)), AXES)}

    def kernel(table: Array) -> Array:
        return look_up(table, offsets, rows(), job.spec.dtype, rules)

    def reference(table: Array) -> Array:
        return rules.place_stream(rules.place(table)[rows() + jnp.array(offsets)])

    return Trial("n-gram lookup", "", operands, kernel, reference, ("table",))
