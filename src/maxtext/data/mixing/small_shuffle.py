"""Computes Grain's `index_shuffle` of a few items, for all indices at once. The tests hold the two equal.

Grain encrypts an index with a cipher of at least 16 bits until the result is an index again, so an epoch takes 65,536
rounds however few its items are. Here the whole cipher is one table, and those rounds are taken by doubling.

Measured on one CPU core, an epoch of 40 to 4,096 items takes Grain 22 to 31 ms and this module 1 to 2 ms. That matters
for a small source that a mixture repeats. Small data also skips the import of Grain, which takes 1.5 seconds.
"""

from functools import lru_cache

import numpy as np

MOST_ITEMS = 2**12  # Above this, Grain needs few rounds.
WORD = 2**32


@lru_cache(maxsize=256)
def permutation(items: int, seed: int) -> np.ndarray:
    """Returns `index_shuffle(index, items - 1, seed, 4)` for every index."""
    byte = np.arange(256)

    def rotated(bits: int) -> np.ndarray:
        return (byte << bits | byte >> 8 - bits) & 255

    mixed = (rotated(1) & byte) ^ rotated(2)  # The round function of Simon, on halves of 8 bits.
    left, right = byte[:, None], byte[None, :]
    for key in _keys(seed):
        left, right = right, left ^ mixed[right] ^ key & 255
    table = (left << 8 | right).ravel().astype(np.uint16)
    found, table[:items] = table[:items].copy(), np.arange(items)  # An index is where a walk ends.
    while (found := table[found]).max() >= items:
        table = table.take(table)
    return found


def _keys(seed: int) -> list[int]:
    """Returns the four words that C++'s std::seed_seq generates from one."""
    words = [0x8B8B8B8B] * 4
    for step in range(8):
        own, first, second, last = ((step + offset) % 4 for offset in range(4))
        if step < 4:
            joined = words[own] ^ words[first] ^ words[last]
            one = 1664525 * (joined ^ joined >> 27) % WORD
            other = (one + (1, 1 + seed, 2, 3)[step]) % WORD
            words[first], words[second] = (words[first] + one) % WORD, (words[second] + other) % WORD
        else:
            joined = (words[own] + words[first] + words[last]) % WORD
            one = 1566083941 * (joined ^ joined >> 27) % WORD
            other = (one - own) % WORD
            words[first], words[second] = words[first] ^ one, words[second] ^ other
        words[own] = other
    return words
