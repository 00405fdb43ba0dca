import jax
import jax.numpy as jnp
import numpy as np

from maxtext.kernels.gated_units import gated_units


def test_gated_units_and_their_gradients_match_the_formulas_beside_rows_of_nan():
    random = np.random.default_rng(0)
    both, weights, d_hidden = (random.normal(size=shape).astype("f") for shape in ((9, 2, 5), (9, 1), (9, 5)))
    both[6:] = weights[6:] = d_hidden[6:] = np.nan

    @jax.jit
    def run(both, weights):
        hidden, pull_back = jax.vjp(lambda *x: gated_units(lambda g, u: jnp.sin(g) * u, *x, 6), both, weights)
        return hidden, *pull_back(d_hidden)

    gate, up = both[:, 0], both[:, 1]
    d_both = (weights * d_hidden)[:, None] * np.stack([np.cos(gate) * up, np.sin(gate)], 1)
    wanted = np.sin(gate) * up * weights, d_both, (d_hidden * np.sin(gate) * up).sum(1, keepdims=True)
    for ours, theirs in zip(run(both, weights), wanted, strict=True):
        np.testing.assert_allclose(ours[:6], theirs[:6], atol=1e-5, equal_nan=False)
