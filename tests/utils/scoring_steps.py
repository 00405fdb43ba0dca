"""The programs of scoring and generation, traced for devices that need not exist."""

import jax
import numpy as np

from maxtext.evaluation.generation import Chunk, Decoder
from maxtext.evaluation.likelihood import Likelihoods
from maxtext.evaluation.requests import Request


def traced(program):
    """Returns the traced programs for a set, for a task, and for one new token in the last layer."""
    likelihoods, asked = Likelihoods(program), [Request(np.arange(40), np.arange(9))] * 4
    steps = [likelihoods.traced(likelihoods.pack(asked, choices)) for choices in (False, True)]

    def by_sequence(dtype):
        shape = program.min_sequences, 1
        return jax.ShapeDtypeStruct(shape, dtype, sharding=program.rules.sharding(program.rules.batch))

    spec, last = program.spec, len(program.spec.layers) - 1
    indices = dict.fromkeys(spec.layers[last].stacks, 0)
    decoder, chunk = Decoder(program, {}, 1), Chunk(by_sequence("int32"), by_sequence("int32"), by_sequence("bool"))
    with program.tracing():
        caches = decoder.empty_caches.eval_shape(last, program.min_sequences, 256)
        carry = decoder.start.eval_shape(program.weights, chunk)
        return [*steps, decoder.layer.trace(last, caches, program.weights, last, indices, carry, chunk)]
