"""Generates tokens for several prompts at once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxtext.configs.schema import Sampling
from maxtext.errors import RunError, note
from maxtext.models import prefixes
from maxtext.models.block import run_layer
from maxtext.models.context import context_of
from maxtext.models.scan import nth
from maxtext.models.weights import Params, bind
from maxtext.specs.layout import TOKENS
from maxtext.trainers.pre_train.program import Program

PROMPT_CHUNK, SMALLEST_CACHE = 64, 128


class Chunk(NamedTuple):
    """[row, token] each."""

    tokens: Any
    positions: Any
    real: Any


class Decoder:
    """Each layer keeps a cache. They are called one by one, so each kind compiles once however deep the model."""

    def __init__(self, program: Program, params: Params, vocabulary: int) -> None:
        """Ids from `vocabulary` on are never chosen."""
        self.program, self.params, self.vocabulary = program, params, vocabulary
        if obstacle := prefixes.obstacle(program.spec):
            note(f"generation has no cache under {obstacle}, and reads the whole text again for each token")
        self.cached, by_row = not obstacle, program.rules.sharding(program.rules.batch)
        spec = program.spec
        self.kinds = [spec.layers.index(layer) for layer in spec.layers]
        self.stack_rows = [
            {name: owners.index(number) for name, owners in spec.owners.items() if number in owners}
            for number in range(len(spec.layers))
        ]
        self.embed = jax.jit(lambda params, tokens: bind(program.model, params).embedded(tokens), out_shardings=by_row)
        self.layer = jax.jit(self._layer, static_argnums=(0, 1), donate_argnums=2, out_shardings=by_row)
        self.whole = jax.jit(self._whole, out_shardings=by_row)
        self.pick = jax.jit(self._pick, static_argnums=0, out_shardings=program.rules.sharding())

    def __call__(
        self,
        prompts: Sequence[Sequence[int]],
        most: int,
        sampling: Sampling,
        is_done: Callable[[list[int]], bool],
        seeds: Sequence[int],
    ) -> list[list[int]]:
        """Up to `most` new tokens for each prompt, to the end of a row. `is_done` takes a prompt's so far."""
        program, longest, count = self.program, self.program.config.max_target_length, len(prompts)
        ways, rows = program.layout.size(*TOKENS), count + -count % program.fewest_rows
        needed = max(max(map(len, prompts)) + most, SMALLEST_CACHE)
        capacity = longest if ways > 1 else min(1 << (needed - 1).bit_length(), longest)
        texts, new = [list(prompt) for prompt in prompts] + [[]] * (rows - count), [list[int]() for _ in prompts]
        live, read = set(range(count)), np.zeros(rows, np.int32)
        caches: list[Any] = [{} for _ in program.spec.layers]
        row_seeds = np.pad(np.array(seeds, np.uint32), (0, rows - count))
        while live:
            read *= self.cached
            left = np.array([len(text) * (row in live) for row, text in enumerate(texts)]) - read
            width = ways * (1 if left.max() == 1 else -(-PROMPT_CHUNK // ways)) if self.cached else capacity
            counts, tokens = left.clip(0, width).astype(np.int32), np.zeros((rows, width), np.int32)
            for row in live:
                tokens[row, : counts[row]] = texts[row][read[row] :][:width]
            chunk = Chunk(tokens, read[:, None] + np.arange(width, dtype=np.int32), np.arange(width) < counts[:, None])
            read = read + counts
            with program.tracing():
                hidden = self._through(chunk, caches, capacity) if self.cached else self.whole(self.params, chunk)
                chosen, finite = jax.device_get(self.pick(sampling, self.params, hidden, counts - 1, row_seeds, read))
            for row in [row for row in live if read[row] == len(texts[row])]:
                if not finite[row]:
                    raise RunError("These weights give logits that are not finite.")
                for tokens_so_far in (texts[row], new[row]):
                    tokens_so_far.append(int(chosen[row]))
                if len(new[row]) == most or len(texts[row]) >= longest or is_done(new[row]):
                    live.remove(row)
        return new

    def _through(self, chunk: Chunk, caches: list[Any], capacity: int) -> Array:
        chunk = jax.tree.map(self._placed, chunk)
        x = self.embed(self.params, chunk.tokens)
        for number, (kind, rows) in enumerate(zip(self.kinds, self.stack_rows, strict=True)):
            x, caches[number] = self.layer(kind, capacity, caches[number], self.params, rows, x, chunk)
        return x

    def _placed(self, array: np.ndarray) -> Array:
        rules = self.program.rules
        return jax.make_array_from_callback(array.shape, rules.sharding(rules.batch), array.__getitem__)

    def _layer(
        self, kind: int, capacity: int, held: Any, params: Params, rows: Any, x: Array, chunk: Chunk
    ) -> tuple[Array, Any]:
        """`kind` is the number of the first such layer, and `rows` says where in each stack this one is."""
        model, cache = bind(self.program.model, params), prefixes.Cache(held, capacity, chunk.positions, chunk.real)
        context = context_of(model.spec, model.target, chunk.tokens, chunk.positions, None, chunk.real, None)
        context = replace(context, layers={kind: model.spec.layers[kind]}, number=kind, prefixes=cache)
        x, _ = run_layer({name: nth(model.layers[name], row) for name, row in rows.items()}, x, context)
        return x, cache.held

    def _whole(self, params: Params, chunk: Chunk) -> Array:
        return bind(self.program.model, params)(chunk.tokens, real=chunk.real)[0]

    def _pick(
        self, sampling: Sampling, params: Params, hidden: Array, last: Array, seeds: Array, counts: Array
    ) -> tuple[Array, Array]:
        model, hidden = bind(self.program.model, params), hidden[jnp.arange(len(hidden)), last]
        logits = model.logits(model.normed(hidden) * model.spec.scales.logits if self.cached else hidden)
        keys = jax.vmap(lambda seed, count: jax.random.fold_in(jax.random.key(seed), count))(seeds, counts)
        chosen = jax.vmap(partial(choose, config=sampling))(logits[:, : self.vocabulary], key=keys)
        return chosen, jnp.isfinite(logits).all(1)


def sampling_of(config: Sampling) -> Sampling:
    """Only the keys that say how a token is chosen."""
    return Sampling.model_validate({key: getattr(config, key) for key in Sampling.model_fields})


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
        allowed = (probabilities.cumsum() - probabilities < config.decode_sampling_nucleus_p).sum().clip(min=1)
    return jax.random.categorical(key, jnp.where(logits >= ranked[allowed - 1], logits, -jnp.inf))
