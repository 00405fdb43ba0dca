"""Scores tokens, and samples text. It keeps no cache of keys and values: it runs the training forward pass."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.configs.schema import Config, Sampling
from maxtext.data.tokenizers import Tokenizer
from maxtext.errors import InputError, RunError
from maxtext.kernels import transformer_engine
from maxtext.models.weights import Params, bind
from maxtext.parallel import hosts
from maxtext.specs.layout import TOKENS
from maxtext.trainers.pre_train import room
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.start import load_params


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
        with (
            jax.default_matmul_precision(program.config.matmul_precision),
            transformer_engine.scope(program.model.target),
        ):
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
    """The prompt and its continuation."""
    tokenizer = Tokenizer(config)
    tokens = tokenizer.prompt(config.prompt)
    if not 0 < len(tokens) < config.max_target_length:
        raise InputError(
            f"prompt has {len(tokens)} tokens. It needs 1 or more, and fewer than "
            f"max_target_length={config.max_target_length}."
        )
    end = min(len(tokens) + config.max_new_tokens, config.max_target_length)
    program = Program(config, hosts.start(config))
    room.for_weights(program)
    params = load_params(program, weights, tokenizer.fingerprint)

    @jax.jit
    def next_token(params: Params, rows: Array, count: Array) -> tuple[Array, Array]:
        model, real = bind(program.model, params), jnp.broadcast_to(jnp.arange(rows.shape[1]) < count, rows.shape)
        logits = model.logits(model(rows, real=real)[0][0, count - 1][None])[0]
        key = jax.random.fold_in(jax.random.key(config.init_weights_seed), count)
        return choose(logits[: tokenizer.size], config, key), jnp.isfinite(logits).all()

    length = config.max_target_length if program.layout.size(*TOKENS) > 1 else -(-end // 128) * 128 if end > 64 else 64
    rows = np.zeros((program.fewest_rows, length), np.int32)
    with jax.default_matmul_precision(config.matmul_precision), transformer_engine.scope(program.model.target):
        compiled = next_token.lower(params, rows, len(tokens)).compile()
        room.for_step(program, compiled, "a forward pass", "Lower max_new_tokens or max_target_length")
        while len(tokens) < end:
            rows[:, : len(tokens)] = tokens
            token, finite = jax.device_get(compiled(params, rows, len(tokens)))
            if not finite:
                raise RunError(f"The weights of {weights} give logits that are not finite.")
            if token == tokenizer.eos:
                break
            tokens.append(int(token))
    return tokenizer.vocabulary.decode(tokens)


def choose(logits: Array, config: Sampling, key: Array) -> Array:
    if config.decode_sampling_strategy == "greedy":
        return logits.argmax()
    logits /= config.decode_sampling_temperature
    ranked = jnp.sort(logits, descending=True)
    allowed: int | Array = len(logits)
    if config.decode_sampling_strategy == "topk":
        allowed = min(config.decode_sampling_top_k, len(logits))
    if config.decode_sampling_strategy == "nucleus":
        probabilities = jax.nn.softmax(ranked)
        allowed = (probabilities.cumsum() - probabilities < config.decode_sampling_nucleus_p).sum()
    return jax.random.categorical(key, jnp.where(logits >= ranked[allowed - 1], logits, -jnp.inf))
