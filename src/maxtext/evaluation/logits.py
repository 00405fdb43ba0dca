"""Computes a model's logits for token ids that the user gives, for `Job.logits`."""

from typing import Any

import jax
import numpy as np
from jax import Array

from maxtext.configs.schema import Config
from maxtext.errors import InputError
from maxtext.models.weights import Params, bind
from maxtext.specs.layout import TOKENS
from maxtext.trainers.pre_train.program import Program

LENGTH_MULTIPLE = 64  # Sequences are padded to a multiple of this, so that few lengths are compiled.


class LogitsFunction:
    """Computes the logits of any number of sequences of any length. It pads them to what the mesh can split."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._forward = jax.jit(self._logits, out_shardings=program.rules.sharding())

    def __call__(self, params: Params, tokens: Any) -> np.ndarray:
        program, ids = self._program, _checked_ids(tokens, self._program.config)
        count, length = np.atleast_2d(ids).shape
        multiple = program.config.max_target_length if program.layout.size(*TOKENS) > 1 else LENGTH_MULTIPLE
        padding = (0, -count % program.min_sequences), (0, -length % multiple)
        padded = np.pad(np.atleast_2d(ids), padding)
        padding_mask = np.pad(np.ones((count, length), bool), padding)
        with program.tracing():
            logits = np.asarray(self._forward(params, padded, padding_mask))
        return logits[:count, :length].reshape(*ids.shape, -1)

    def _logits(self, params: Params, tokens: Array, padding_mask: Array) -> Array:
        model = bind(self._program.model, params)
        return model.logits(model(tokens, real=padding_mask)[0])


def _checked_ids(tokens: Any, config: Config) -> np.ndarray:
    usage = "logits() takes token ids, as one list or as sequences of equal length."
    try:
        ids = np.asarray(tokens)
    except ValueError as error:
        raise InputError(usage) from error
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or not ids.size:
        raise InputError(usage)
    if ids.min() < 0 or ids.max() >= config.vocab_size or ids.shape[-1] > config.max_target_length:
        raise InputError(
            f"logits() takes ids from 0 to below vocab_size={config.vocab_size}, in sequences of up to "
            f"max_target_length={config.max_target_length}."
        )
    return ids.astype(np.int32)
