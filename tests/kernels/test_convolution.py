import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.kernels.convolution import silu_convolution


@pytest.mark.parametrize("lengths", [(5, 1, 2, 4), (12,), (2,)], ids=["packed", "whole", "shorter than the taps"])
def test_the_convolution_and_its_gradients_are_those_of_each_document_alone(lengths):
    random = np.random.default_rng(0)
    x, d_output = random.normal(size=(2, 2, sum(lengths), 3)).astype("f4")
    taps = random.normal(size=(3, 1, 4)).astype("f4")
    positions = np.concatenate([np.arange(n) for n in lengths])[None] if len(lengths) > 1 else None

    def by_xla(x, taps):
        options = {"dimension_numbers": ("NWC", "OIW", "NWC"), "feature_group_count": 3, "precision": "highest"}
        documents = jnp.split(x, np.cumsum(lengths)[:-1], axis=1)
        sums = [jax.lax.conv_general_dilated(each, taps, (1,), [(3, 0)], **options) for each in documents]
        return jax.nn.silu(jnp.concatenate(sums, 1))

    def results(function):
        output, pull_back = jax.vjp(function, x, taps)
        return output, *pull_back(d_output)

    both = jax.jit(lambda: (results(lambda *operands: silu_convolution(*operands, positions)), results(by_xla)))()
    for found, wanted in zip(*both, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
