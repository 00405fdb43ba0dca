"""The numerators and the denominator of a softmax over the vocabulary, in as few passes over the logits as can be."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from maxtext.configs.fields import divisors
from maxtext.parallel.rules import Axes

LARGEST_EXPONENT = 60.0  # Leaves float32 and bfloat16 room for the sum over a vocabulary, and for its reciprocal.
WIDEST_BLOCK = 4096


class Exponentials(NamedTuple):
    """Of logits [token, vocab], less a shift for each token."""

    values: Array  # [token, vocab], times the slope of the soft cap.
    partition: Array  # [token]: their sum without that slope, in float32.
    shift: Array  # [token]


def cap_slope(logits: Array, cap: float | None) -> Array | float:
    """Returns the derivative of the soft cap, from the capped logits."""
    return 1 - (logits / cap) ** 2 if cap else 1.0


def exponentials(logits: Array, guess: Array, needed: Array, cap: float | None, dtype: Any, axes: Axes) -> Exponentials:
    """`guess` holds one of each token's own logits. `axes` are the mesh's that split the vocabulary.

    The results of tokens that are not `needed` are finite, and may be wrong.
    """
    return lax.platform_dependent(
        logits,
        cuda=lambda logits: shifted_by_guess(logits, guess, needed, cap, dtype, axes),
        default=lambda logits: shifted_by_largest(logits, cap, dtype, axes),
    )


def shifted_by_largest(logits: Array, cap: float | None, dtype: Any, axes: Axes) -> Exponentials:
    """The usual form, which finds each token's largest logit first."""
    shift = lax.pmax(logits.max(1), axes)
    values = jnp.exp(logits - shift[:, None])
    return Exponentials((values * cap_slope(logits, cap)).astype(dtype), lax.psum(values.sum(1), axes), shift)


def shifted_by_guess(
    logits: Array, guess: Array, needed: Array, cap: float | None, dtype: Any, axes: Axes
) -> Exponentials:
    """Reads the logits once, and not once more to find the largest first: any shift that does not overflow is exact.

    The same pass finds the largest. It is repeated with those if one lies too far above its guess.
    """

    # XLA writes the exponentials in the kernel that sums them only if it need not split the sum into blocks itself.
    width = max(size for size in divisors(logits.shape[1]) if size <= WIDEST_BLOCK)
    blocks = logits.reshape(len(logits), -1, width)

    def attempt(last: tuple[Exponentials, Array, Array]) -> tuple[Exponentials, Array, Array]:
        shift = last[1]
        values = jnp.exp(jnp.minimum(blocks - shift[:, None, None], LARGEST_EXPONENT))
        sums, tops = lax.optimization_barrier((values.sum(2), blocks.max(2)))
        found = Exponentials((values * cap_slope(blocks, cap)).astype(dtype), lax.psum(sums.sum(1), axes), shift)
        largest = lax.pmax(tops.max(1), axes)
        return found, largest, needed & (largest - shift > LARGEST_EXPONENT)

    nothing = Exponentials(lax.empty(blocks.shape, dtype), guess, guess)
    found = lax.while_loop(lambda last: last[2].any(), attempt, (nothing, guess, jnp.ones_like(needed)))[0]
    return found._replace(values=found.values.reshape(logits.shape))
