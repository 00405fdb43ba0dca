"""Mamba-2's chunked form, against its definition."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.kernels.state_space import chunked, state_space

LENGTH = 45


def operands():
    """Returns two groups of two heads, of which one remembers the whole sequence and one forgets within a token."""
    random = np.random.default_rng(0)
    query, key, value = (random.normal(size=(2, LENGTH, *shape)) for shape in ((2, 5), (2, 5), (4, 3)))
    log_decay = -random.uniform(size=(2, LENGTH, 4, 1)) * np.array([0.01, 0.1, 1, 300])[:, None]
    return [x.astype(np.float32) for x in (query, key, value, log_decay)]


def as_attention(query, key, value, log_decay, segments):
    """Computes the paper's quadratic form in float64."""
    sums = log_decay[..., 0].astype(np.float64).cumsum(1)
    seen = (segments[:, :, None] == segments[:, None]) & np.tri(LENGTH, dtype=bool)
    decays = np.exp(np.where(seen[..., None], sums[:, :, None] - sums[:, None], -np.inf))
    return np.einsum("bijh,bjhd->bihd", np.einsum("bign,bjgn->bijg", query, key).repeat(2, -1) * decays, value)


@pytest.mark.parametrize("chunk", [1, 6, 64])
def test_the_state_stops_at_the_edge_of_a_document(chunk):
    segments = np.stack([np.searchsorted(starts, range(LENGTH), "right") for starts in ([1, 12, 13], [20, 44])])
    found = jax.jit(partial(state_space, chunk=chunk))(*operands(), segments)
    np.testing.assert_allclose(found, as_attention(*operands(), segments), atol=2e-5)


@pytest.mark.parametrize(("dtype", "at_once", "tolerance"), [("float32", 3, 1e-5), ("bfloat16", 1024, 2e-2)])
def test_chunks_have_the_gradients_of_the_recurrence(dtype, at_once, tolerance):
    *arrays, log_decay = operands()
    arrays = [jnp.asarray(x, dtype) for x in arrays]

    @partial(jax.jit, static_argnums=0)
    def results(function):
        output, pull_back = jax.vjp(function, *arrays, log_decay)
        return jax.tree.map(jnp.float32, (output, *pull_back(arrays[2][::-1].astype(output.dtype))))

    wanted = results(partial(state_space, segments=None, chunk=1))
    for found, expected in zip(results(partial(chunked, size=4, at_once=at_once)), wanted, strict=True):
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)
