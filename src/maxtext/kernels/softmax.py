"""The numerators and the denominator of a softmax over the vocabulary, in as few reads of the logits as possible."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from maxtext.configs.fields import divisors
from maxtext.specs.sharding import Axes

LARGEST_EXPONENT = 60.0  # Leaves float32 and bfloat16 room for the sum over a vocabulary, and for its reciprocal.
WIDEST_BLOCK = 4096


class Exponentials(NamedTuple):
    """The exponentials of logits [token, vocab], after a shift for each token is subtracted."""

    values: Array  # [token, vocab], times the slope of the soft cap.
    partition: Array  # [token]: their sum without that slope, in float32.
    shift: Array  # [token]


def cap_slope(logits: Array, cap: float | None) -> Array | float:
    """Returns the derivative of the soft cap, from the capped logits."""
    return 1 - (logits / cap) ** 2 if cap else 1.0


def exponentials(logits: Array, guess: Array, needed: Array, cap: float | None, dtype: Any, axes: Axes) -> Exponentials:
    """Returns the shifted exponentials of logits [token, vocab] in `dtype`, by the platform's fastest method.

    `guess` [token] holds any one of each token's logits. `axes` are the mesh axes that shard the vocabulary. The
    results of tokens that are not `needed` are finite, and may be wrong.
    """
    return lax.platform_dependent(
        logits,
        cuda=lambda logits: shifted_by_guess(logits, guess, needed, cap, dtype, axes),
        default=lambda logits: shifted_by_largest(logits, cap, dtype, axes),
    )


def shifted_by_largest(logits: Array, cap: float | None, dtype: Any, axes: Axes) -> Exponentials:
    """Shifts by each token's largest logit, as a softmax usually does."""
    shift = lax.pmax(logits.max(1), axes)
    values = jnp.exp(logits - shift[:, None])
    return Exponentials((values * cap_slope(logits, cap)).astype(dtype), lax.psum(values.sum(1), axes), shift)


def shifted_by_guess(
    logits: Array, guess: Array, needed: Array, cap: float | None, dtype: Any, axes: Axes
) -> Exponentials:
    """Shifts by `guess`, and so reads the logits only once: any shift that does not overflow is exact.

    The same read finds the largest logits. If one lies too far above its guess, it is repeated with them as the shifts.
    """

    # XLA writes the exponentials in the kernel that sums them only if it need not split the sum into blocks itself.
    width = max(size for size in divisors(logits.shape[1]) if size <= WIDEST_BLOCK)
    blocks = logits.reshape(len(logits), -1, width)

    def attempt(last: tuple[Exponentials, Array, Array]) -> tuple[Exponentials, Array, Array]:
        shift = last[1]
        values = jnp.exp(jnp.minimum(blocks - shift[:, None, None], LARGEST_EXPONENT))
        sums, maxima = lax.optimization_barrier((values.sum(2), blocks.max(2)))
        result = Exponentials((values * cap_slope(blocks, cap)).astype(dtype), lax.psum(sums.sum(1), axes), shift)
        largest = lax.pmax(maxima.max(1), axes)
        return result, largest, needed & (largest - shift > LARGEST_EXPONENT)

    initial = Exponentials(lax.empty(blocks.shape, dtype), guess, guess)
    result = lax.while_loop(lambda last: last[2].any(), attempt, (initial, guess, jnp.ones_like(needed)))[0]
    return result._replace(values=result.values.reshape(logits.shape))
