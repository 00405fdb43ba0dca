"""The embedding's gradient as GPUs add it up, against NumPy's."""

from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from maxtext.kernels import embedding
from maxtext.parallel.rules import Rules, vmap_over

TOKENS = {
    "runs over several blocks": lambda random: random.choice([3, 7, 8, 39], (3, 211), p=[0.7, 0.2, 0.05, 0.05]),
    "one token": lambda random: np.full((3, 211), 39),
    "some outside the table": lambda random: random.integers(-20, 60, (3, 211)),
}


@jax.jit
def with_gradient(table, tokens, cotangent):
    found, back = jax.vjp(lambda table: embedding.lookup(table, tokens), table)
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


def gradient_over_a_mesh(sizes, mapped):
    """Takes the GPU path. A mapped data axis stands for replicas that accumulate their own micro-batches."""
    random, mesh = np.random.default_rng(1), Mesh(np.reshape(jax.devices(), list(sizes.values())), tuple(sizes))
    tokens, cotangent = random.integers(0, 40, (2, 8, 6)), np.float32(random.integers(-99, 99, (2, 8, 6, 16)))
    rules = Rules(mesh, ("data",) * mapped)

    def gradient(tokens, cotangent):
        return jax.vjp(lambda table: embedding.embed_tokens(table, tokens, rules), np.zeros((40, 16), "f"))[1](
            cotangent
        )[0]

    with mock.patch.object(embedding, "on_gpus", lambda rules: True):
        inputs = (tokens, cotangent) if mapped else (np.concatenate(tokens), np.concatenate(cotangent))
        found = np.asarray(jax.jit(vmap_over("data", gradient) if mapped else gradient)(*inputs))
    expected = np.zeros((40, 16))
    np.add.at(expected, tokens, cotangent)
    return found.sum(0) if mapped else found, expected


@pytest.mark.cpu_only
@pytest.mark.parametrize(("third", "mapped"), [("context", False), ("stage", False), ("tensor", True)])
def test_the_gradient_of_a_table_that_the_mesh_splits(third, mapped, eight_devices):
    sizes = {"data": 2, "fsdp": 2, "expert": 1, third: 2}
    np.testing.assert_array_equal(*eight_devices(gradient_over_a_mesh, sizes, mapped))
