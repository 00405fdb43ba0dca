"""The programs of scoring and generation, traced for devices that need not exist."""

import jax
import numpy as np

from maxtext.evaluation.generation import Chunk, Decoder
from maxtext.evaluation.likelihood import Likelihoods
from maxtext.evaluation.requests import Request


def traced(program):
    """For a set, for a task, and for one new token in the last layer."""
    likelihoods, asked = Likelihoods(program), [Request(np.arange(40), np.arange(9))] * 4
    steps = [likelihoods.traced(likelihoods.pack(asked, choices)) for choices in (False, True)]

    def by_row(dtype, *sides):
        shape = program.fewest_rows, 1, *sides
        return jax.ShapeDtypeStruct(shape, dtype, sharding=program.rules.sharding(program.rules.batch))

    spec, last = program.spec, len(program.spec.layers) - 1
    rows = {name: 0 for name, owners in spec.owners.items() if last in owners}
    inputs = by_row(spec.dtype, spec.emb_dim), Chunk(by_row("int32"), by_row("int32"), by_row("bool"))
    with program.tracing():
        return [*steps, Decoder(program, {}, 1).layer.trace(last, 256, {}, program.weights, rows, *inputs)]
