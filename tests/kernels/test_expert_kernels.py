from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.kernels import grouped_matmul
from maxtext.kernels.delta_rule import chunked, recurrent
from tests.reference.experts import delta_rule

KERNELS = {
    "looped": grouped_matmul.looped_tiles,
    "batched": grouped_matmul.batched_tiles,
    "megablox": lambda *inputs: grouped_matmul.megablox(*inputs, interpret=jax.default_backend() != "tpu"),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_grouped_products_match_numpy_for_uneven_empty_and_unused_groups(kernel):
    random = np.random.default_rng(0)
    x, weights, d_output = (random.normal(size=shape).astype("f4") for shape in ((100, 12), (5, 12, 7), (100, 7)))

    @jax.jit
    def run(sizes):
        output, pull_back = jax.vjp(lambda *both: KERNELS[kernel](*both, sizes), jnp.array(x), jnp.array(weights))
        return output, *pull_back(d_output)

    for sizes in ([20, 20, 20, 20, 20], [0, 0, 100, 0, 0], [1, 50, 0, 17, 3], [0, 0, 0, 0, 0]):
        with jax.default_matmul_precision("highest"):
            output, d_x, d_weights = run(np.array(sizes, np.int32))
        groups = np.repeat(np.arange(5), sizes)
        used = len(groups)
        np.testing.assert_allclose(output[:used], np.einsum("ri,rio->ro", x[:used], weights[groups]), atol=1e-4)
        np.testing.assert_allclose(d_x[:used], np.einsum("ro,rio->ri", d_output[:used], weights[groups]), atol=1e-4)
        wanted = np.einsum("rg,ri,ro->gio", np.eye(5)[groups], x[:used], d_output[:used])
        np.testing.assert_allclose(d_weights, wanted, atol=1e-4)


@pytest.mark.cpu_only
@pytest.mark.parametrize("groups", [8, 128])
def test_the_gpu_product_costs_what_its_rows_do_for_any_number_of_groups(groups):
    shapes = (jax.ShapeDtypeStruct(shape, "f4") for shape in ((8192, 256), (groups, 256, 256)))
    lowered = jax.jit(grouped_matmul.batched_tiles).lower(*shapes, np.zeros(groups, np.int32))
    assert lowered.cost_analysis()["flops"] < 1.6 * 2 * 8192 * 256 * 256


@pytest.mark.parametrize("decay", [0.05, 300.0], ids=["weak", "strong"])
def test_the_chunked_delta_rule_matches_the_recurrence_and_numpy(decay):
    random = np.random.default_rng(0)
    query, key, value = (random.normal(size=(1, 37, 2, dim)) for dim in (6, 6, 10))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    inputs = query, key, value, -decay * random.random(key.shape) ** 8, 2 * random.random((1, 37, 2, 1))

    def results(rule):
        def run(*inputs):
            output, pull_back = jax.vjp(rule, *inputs)
            return output, *pull_back(jnp.cos(output))

        with jax.default_matmul_precision("highest"):
            return jax.jit(run)(*(array.astype("f4") for array in inputs))

    got = results(partial(chunked, size=16))
    np.testing.assert_allclose(got[0][0, :, 1], delta_rule(*(array[0, :, 1] for array in inputs)), atol=5e-5)
    for ours, plain in zip(got, results(recurrent), strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-4 * np.abs(plain).max(), equal_nan=False)
