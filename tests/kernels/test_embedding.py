"""The embedding's gradient as GPUs add it up, against NumPy's."""

import jax
import numpy as np
import pytest

from maxtext.kernels.embedding import looked_up

TOKENS = {
    "runs over several blocks": lambda random: random.choice([3, 7, 8, 39], (3, 211), p=[0.7, 0.2, 0.05, 0.05]),
    "one token": lambda random: np.full((3, 211), 39),
    "some outside the table": lambda random: random.integers(-20, 60, (3, 211)),
}


@jax.jit
def with_gradient(table, tokens, cotangent):
    found, back = jax.vjp(lambda table: looked_up(table, tokens), table)
    return found, back(cotangent)[0]


@pytest.mark.parametrize("kind", TOKENS)
def test_each_row_gets_the_sum_of_its_tokens_gradients(kind):
    random = np.random.default_rng(0)
    tokens = TOKENS[kind](random)
    table, cotangent = (np.float32(random.integers(-99, 99, (*rows, 5))) for rows in ((40,), tokens.shape))
    inside, expected = (tokens >= 0) & (tokens < 40), np.zeros_like(table)
    np.add.at(expected, tokens[inside], cotangent[inside])
    found, gradient = with_gradient(table, tokens, cotangent)
    np.testing.assert_array_equal(found, table[tokens.clip(0, 39)] * inside[..., None])
    np.testing.assert_array_equal(gradient, expected)
