"""The keys of the n-gram embeddings, their checks, and the constants of the hash that follow from them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Annotated

from pydantic import BeforeValidator, Field

from maxtext.configs.fields import Count, Natural, Needs, Seed
from maxtext.layers.sizes import Sizes

LARGEST_BASE = 2_000_000_000  # So that a head's number of rows fits 31 bits.
SEED_STEP = 10_007  # Between the seeds of successive layers.


class NgramKeys(Sizes):
    vocab_size: Count
    use_ple_layer: bool
    ple_layer_id: Annotated[tuple[Natural, ...], BeforeValidator(lambda ids: [ids] if isinstance(ids, int) else ids)]
    ple_embed_dim: Count | None
    ple_conv_kernel_size: Annotated[Count, Field(le=64)]
    ple_seed: Seed
    ple_eos_token_id: Natural | None
    ngram_size: Annotated[Count, Field(ge=2, le=16)]
    heads_per_ngram: Annotated[Count, Field(le=256)]
    ngram_vocab_size_base: Annotated[Count, Field(le=LARGEST_BASE)]
    make_ngram_vocab_size_divisible_by: Count
    split_ngram_parts: Annotated[Count, Field(le=100_000)]

    @property
    def ngram_layers(self) -> list[int]:
        """The numbers of the layers that have n-gram embeddings, in rising order."""
        return sorted(set(self.ple_layer_id)) if self.use_ple_layer else []

    @property
    def ngram_eos(self) -> int:
        return self.vocab_size - 1 if self.ple_eos_token_id is None else self.ple_eos_token_id

    def problems(self) -> Iterator[str]:
        return _problems(self) if self.use_ple_layer else iter(())

    def needs(self) -> Needs:
        own = NgramKeys.model_fields.keys() - Sizes.model_fields.keys() - {"vocab_size", "use_ple_layer"}
        yield "use_ple_layer=true", self.use_ple_layer, " ".join(own)


def _problems(config: NgramKeys) -> Iterator[str]:
    if not config.ngram_layers or config.ngram_layers[-1] >= config.num_decoder_layers:
        yield f"use_ple_layer=true needs a ple_layer_id from 0 to {config.num_decoder_layers - 1}, or a list of them."
    heads, width = (config.ngram_size - 1) * config.heads_per_ngram, config.ple_embed_dim or config.emb_dim
    if width % heads:
        yield f"ple_embed_dim={width} must be a multiple of {heads}, which is (ngram_size - 1) x heads_per_ngram."
    if config.ngram_eos >= config.vocab_size:
        yield f"ple_eos_token_id={config.ngram_eos} must be below vocab_size={config.vocab_size}."


@dataclass(frozen=True)
class NgramSpec:
    """One layer's n-gram embeddings. Each n from 2 up has the same number of heads, and each head its own rows."""

    multipliers: tuple[int, ...]  # For the token itself, and for each earlier one in the longest n-gram.
    head_rows: tuple[int, ...]  # A different prime for each head, by which its hash is divided.
    rows: int  # Those of all heads, and the padding after them.
    width: int  # Of all heads together.
    taps: int
    eos: int  # No n-gram reaches back over this token, which also stands for the tokens that one lacks.

    @property
    def longest(self) -> int:
        return len(self.multipliers)

    @property
    def offsets(self) -> tuple[int, ...]:
        """The first row of each head."""
        return tuple(itertools.accumulate(self.head_rows[:-1], initial=0))

    @property
    def reach(self) -> int:
        """How many tokens the convolution looks back. Its dilation is the length of the longest n-gram."""
        return (self.taps - 1) * self.longest


def ngram_of(config: NgramKeys, number: int) -> NgramSpec:
    """Returns the settings of layer `number`. Its hash depends on how many earlier layers have n-grams."""
    earlier, heads = config.ngram_layers.index(number), (config.ngram_size - 1) * config.heads_per_ngram
    head_rows = _primes_from(config.ngram_vocab_size_base, (earlier + 1) * heads)[-heads:]
    # The multipliers are odd, and small enough that a product with a token fits 63 bits.
    choices = max((2**63 - 1) // config.vocab_size // 2, 1)
    draws = itertools.islice(_splitmix64(config.ple_seed + SEED_STEP * earlier), 1, config.ngram_size + 1)
    return NgramSpec(
        multipliers=tuple(2 * (draw % choices) + 1 for draw in draws),
        head_rows=head_rows,
        rows=sum(head_rows) + -sum(head_rows) % config.make_ngram_vocab_size_divisible_by,
        width=config.ple_embed_dim or config.emb_dim,
        taps=config.ple_conv_kernel_size,
        eos=config.ngram_eos,
    )


def _splitmix64(state: int) -> Iterator[int]:
    """Yields the outputs of the generator SplitMix64, from this seed."""
    while True:
        mixed = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            mixed = (mixed ^ mixed >> shift) * factor % 2**64
        yield mixed


@cache
def _primes_from(least: int, count: int) -> tuple[int, ...]:
    primes = (n for n in itertools.count(max(least, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return tuple(itertools.islice(primes, count))
