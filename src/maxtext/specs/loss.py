"""Chooses how many tiles of tokens the loss takes, so that the logits of a whole batch never exist."""

import math

CPU_LOGITS_PER_TILE = 2**24
CPU_TOKENS_PER_TILE = 512  # At most, so that a tile stays in cache.
LOGITS_PER_TILE = 2**28  # On an accelerator, to the nearest power of two in tokens.
MIN_TOKENS_PER_TILE = 256  # Every tile reads and writes the whole gradient of the output matrix.
MOST_SOURCES = 64**2  # A step sums the loss for so many data sources, so that it compiles without reading a mixture.


def loss_tiles(tokens: int, vocab_size: int, platform: str) -> int:
    """Returns the number of tiles for the tokens of one device's micro-batch."""
    if platform == "cpu":
        per_tile = min(CPU_LOGITS_PER_TILE // vocab_size, CPU_TOKENS_PER_TILE)
    else:
        per_tile = 2 ** round(math.log2(LOGITS_PER_TILE / vocab_size))
    return max(math.ceil(tokens / max(per_tile, MIN_TOKENS_PER_TILE)), 1)
