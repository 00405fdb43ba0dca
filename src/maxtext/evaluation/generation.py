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
from maxtext.layers.part import Buffer
from maxtext.layers.stacks import layer_caches, without_cache
from maxtext.models.block import Caches, Carry, run_layer
from maxtext.models.context import Context, context_of
from maxtext.models.scan import nth
from maxtext.models.weights import Params, bind
from maxtext.specs.layout import TOKENS
from maxtext.trainers.pre_train.program import Program

PROMPT_CHUNK, SMALLEST_CACHE = 64, 128


class Chunk(NamedTuple):
    """The tokens that one call reads. Each field is [sequence, token]."""

    tokens: Any
    positions: Any
    real: Any


class Decoder:
    """Generates with the parts' caches. Layers are called one by one, so each distinct layer compiles only once."""

    def __init__(self, program: Program, params: Params, vocabulary: int) -> None:
        """Prepares to generate with these weights. Ids from `vocabulary` on are never chosen."""
        self.program, self.params, self.vocabulary = program, params, vocabulary
        if uncached := without_cache(program.spec):
            note(f"generation has no cache for {', '.join(uncached)}, and reads the whole text again for each token")
        self.cached, by_sequence = not uncached, program.rules.sharding(program.rules.batch)
        spec = program.spec
        self.kinds = [spec.layers.index(layer) for layer in spec.layers]
        self.stack_indices = [
            {name: owners.index(number) for name, owners in spec.owners.items() if number in owners}
            for number in range(len(spec.layers))
        ]
        self.empty_caches = jax.jit(self._empty_caches, static_argnums=(0, 1, 2), out_shardings=by_sequence)
        self.start = jax.jit(self._start, out_shardings=by_sequence)
        self.layer = jax.jit(self._layer, static_argnums=0, donate_argnums=1, out_shardings=by_sequence)
        self.finish = jax.jit(self._finish, out_shardings=by_sequence)
        self.forward_uncached = jax.jit(self._forward_uncached, out_shardings=by_sequence)
        self.pick = jax.jit(self._pick, static_argnums=0, out_shardings=program.rules.sharding())

    def __call__(
        self,
        prompts: Sequence[Sequence[int]],
        most: int,
        sampling: Sampling,
        is_done: Callable[[list[int]], bool],
        seeds: Sequence[int],
    ) -> list[list[int]]:
        """Returns up to `most` new tokens for each prompt. `is_done` gets a prompt's new tokens after each one."""
        program, longest, count = self.program, self.program.config.max_target_length, len(prompts)
        ways, sequences = program.layout.size(*TOKENS), count + -count % program.min_sequences
        needed = max(max(map(len, prompts)) + most, SMALLEST_CACHE)
        capacity = longest if ways > 1 else min(1 << (needed - 1).bit_length(), longest)
        texts, new = [list(prompt) for prompt in prompts] + [[]] * (sequences - count), [list[int]() for _ in prompts]
        live, read = set(range(count)), np.zeros(sequences, np.int32)
        caches = [self.empty_caches(kind, sequences, capacity) for kind in self.kinds] if self.cached else []
        all_seeds = np.pad(np.array(seeds, np.uint32), (0, sequences - count))
        while live:
            read *= self.cached
            left = np.array([len(text) * (sequence in live) for sequence, text in enumerate(texts)]) - read
            width = ways * (1 if left.max() == 1 else -(-PROMPT_CHUNK // ways)) if self.cached else capacity
            counts, tokens = left.clip(0, width).astype(np.int32), np.zeros((sequences, width), np.int32)
            for sequence in live:
                tokens[sequence, : counts[sequence]] = texts[sequence][read[sequence] :][:width]
            chunk = Chunk(tokens, read[:, None] + np.arange(width, dtype=np.int32), np.arange(width) < counts[:, None])
            read = read + counts
            with program.tracing():
                hidden = (
                    self._forward_cached(chunk, caches) if self.cached else self.forward_uncached(self.params, chunk)
                )
                chosen, finite = jax.device_get(self.pick(sampling, self.params, hidden, counts - 1, all_seeds, read))
            for sequence in [sequence for sequence in live if read[sequence] == len(texts[sequence])]:
                if not finite[sequence]:
                    raise RunError("These weights give logits that are not finite.")
                for tokens_so_far in (texts[sequence], new[sequence]):
                    tokens_so_far.append(int(chosen[sequence]))
                if len(new[sequence]) == most or len(texts[sequence]) >= longest or is_done(new[sequence]):
                    live.remove(sequence)
        return new

    def _forward_cached(self, chunk: Chunk, caches: list[Caches]) -> Array:
        chunk = jax.tree.map(self._placed, chunk)
        carry = self.start(self.params, chunk)
        for number, (kind, indices) in enumerate(zip(self.kinds, self.stack_indices, strict=True)):
            carry, caches[number] = self.layer(kind, caches[number], self.params, number, indices, carry, chunk)
        return self.finish(self.params, carry, chunk)

    def _placed(self, array: np.ndarray) -> Array:
        rules = self.program.rules
        return jax.make_array_from_callback(array.shape, rules.sharding(rules.batch), array.__getitem__)

    def _context(self, chunk: Chunk) -> Context:
        return context_of(self.program.spec, self.program.target, chunk.tokens, chunk.positions, real=chunk.real)

    def _empty_caches(self, kind: int, sequences: int, capacity: int) -> Caches:
        spec = self.program.spec

        def zeros(buffer: Buffer) -> Array:
            return jnp.zeros((sequences, *buffer.shape), buffer.dtype or spec.dtype)

        declared = layer_caches(spec, spec.layers[kind], capacity)
        return {name: jax.tree.map(zeros, dict(cache or {})) for name, cache in declared.items()}

    def _start(self, params: Params, chunk: Chunk) -> Carry:
        return bind(self.program.model, params).start(self._context(chunk))

    def _layer(
        self, kind: int, caches: Caches, params: Params, number: Any, indices: Any, carry: Carry, chunk: Chunk
    ) -> tuple[Carry, Caches]:
        """Runs layer `number`. `kind` is the first layer like it, and `indices` says where it is in each stack."""
        model = bind(self.program.model, params)
        context = replace(self._context(chunk), layers={kind: model.spec.layers[kind]}, number=number)
        weights = {name: nth(model.layers[name], index) for name, index in indices.items()}
        return run_layer(model.spec, weights, carry, context, caches)[0], caches

    def _finish(self, params: Params, carry: Carry, chunk: Chunk) -> Array:
        return bind(self.program.model, params).finish(carry, self._context(chunk))

    def _forward_uncached(self, params: Params, chunk: Chunk) -> Array:
        return bind(self.program.model, params)(chunk.tokens, real=chunk.real).hidden

    def _pick(
        self, sampling: Sampling, params: Params, hidden: Array, last: Array, seeds: Array, counts: Array
    ) -> tuple[Array, Array]:
        model, hidden = bind(self.program.model, params), hidden[jnp.arange(len(hidden)), last]
        logits = model.logits(hidden)
        keys = jax.vmap(lambda seed, count: jax.random.fold_in(jax.random.key(seed), count))(seeds, counts)
        chosen = jax.vmap(partial(choose, config=sampling))(logits[:, : self.vocabulary], key=keys)
        return chosen, jnp.isfinite(logits).all(1)


def sampling_of(config: Sampling) -> Sampling:
    """Returns only the keys that say how a token is chosen."""
    return Sampling.model_validate({key: getattr(config, key) for key in Sampling.model_fields})


def choose(logits: Array, config: Sampling, key: Array) -> Array:
    """Returns the next token of one sequence, by decode_sampling_strategy."""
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
