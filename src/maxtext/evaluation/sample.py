"""Gives the logits of tokens, and samples text."""

from typing import Any

import jax
import numpy as np
from jax import Array

from maxtext.configs.schema import Config
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError
from maxtext.evaluation.generation import Decoder, choose, sampling_of
from maxtext.evaluation.prompting import ChatPrompts
from maxtext.evaluation.scoring import program_for
from maxtext.models.weights import Params, bind
from maxtext.specs.layout import TOKENS
from maxtext.trainers.pre_train import memory_check
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.start import load_params

__all__ = ["Scorer", "choose", "complete"]


class Scorer:
    """Gives the logits of any number of rows of any length. They are padded to what the mesh can split."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.forward = jax.jit(self._logits, out_shardings=program.rules.sharding())

    def __call__(self, params: Params, tokens: Any) -> np.ndarray:
        program, ids = self.program, _ids(tokens, self.program.config)
        count, length = np.atleast_2d(ids).shape
        unit = program.config.max_target_length if program.layout.size(*TOKENS) > 1 else 64
        padding = (0, -count % program.fewest_rows), (0, -length % unit)
        rows, real = np.pad(np.atleast_2d(ids), padding), np.pad(np.ones((count, length), bool), padding)
        with program.tracing():
            logits = np.asarray(self.forward(params, rows, real))
        return logits[:count, :length].reshape(*ids.shape, -1)

    def _logits(self, params: Params, rows: Array, real: Array) -> Array:
        model = bind(self.program.model, params)
        return model.logits(model(rows, real=real)[0])


def _ids(tokens: Any, config: Config) -> np.ndarray:
    wanted = "logits() takes token ids, as one list or as rows of equal length."
    try:
        ids = np.asarray(tokens)
    except ValueError as error:
        raise InputError(wanted) from error
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or not ids.size:
        raise InputError(wanted)
    if ids.min() < 0 or ids.max() >= config.vocab_size or ids.shape[-1] > config.max_target_length:
        raise InputError(
            f"logits() takes ids from 0 to below vocab_size={config.vocab_size}, in rows of up to "
            f"max_target_length={config.max_target_length}."
        )
    return ids.astype(np.int32)


def complete(config: Config, weights: str) -> str:
    """The prompt and its continuation, or with apply_chat_template, the answer to it."""
    tokenizer = Tokenizer(config)
    if config.apply_chat_template:
        chat = ChatPrompts(config, tokenizer)
        tokens, stop_ids = chat.template.prompt_ids([{"role": "user", "content": config.prompt}]), chat.stop_ids
    else:
        tokens, stop_ids = tokenizer.prompt(config.prompt), {tokenizer.eos}
    if not 0 < len(tokens) < config.max_target_length:
        raise InputError(
            f"prompt has {len(tokens)} tokens. It needs 1 or more, and fewer than "
            f"max_target_length={config.max_target_length}."
        )
    # One row gives the cores nothing to share out, and no batches are counted.
    program = program_for(config.updated({"cpu_cores": 1, "eval_steps": 0}))
    decoder = Decoder(program, load_params(program, weights), tokenizer.size)
    with memory_check.running_out():
        options = config.max_new_tokens, sampling_of(config), lambda ids: ids[-1] in stop_ids
        (new,) = decoder([tokens], *options, [config.init_weights_seed])
    shown = [] if config.apply_chat_template else tokens
    return tokenizer.vocabulary.decode(shown + new[: len(new) - (new[-1] in stop_ids)])
