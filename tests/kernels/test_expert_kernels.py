from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext import kernels
from maxtext.kernels import grouped_matmul
from maxtext.specs.kernels import Quantization
from maxtext.specs.model import model_spec
from maxtext.specs.tuning import tune
from tests.kernels.test_quantized import rounded
from tests.utils.test_helpers import tiny_config

LOADS = [60, 60, 60, 60, 60], [0, 0, 300, 0, 0], [1, 230, 0, 17, 3], [0, 0, 0, 0, 0]


def tuned(experts, quantization=""):
    config = tiny_config(num_experts=5)
    tuning = replace(tune(config, model_spec(config), jax.default_backend()), experts=experts)
    return lambda *inputs: grouped_matmul.grouped_matmul(
        *inputs, replace(tuning, quantization=Quantization(quantization))
    )


def results(kernel, loads, inputs=12, outputs=7, dtype="float32", rows=300):
    """Yields, for each load, each row's group, the operands, and the three matmuls' results. Unused rows hold NaN."""
    random = np.random.default_rng(0)
    shapes = (rows, inputs), (5, inputs, outputs), (rows, outputs)
    x, weights, d_output = (random.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes)

    @jax.jit
    def run(sizes):
        given, d_given = (jnp.where(jnp.arange(rows)[:, None] < sizes.sum(), array, jnp.nan) for array in (x, d_output))
        output, pull_back = jax.vjp(lambda *both: kernel(*both, sizes), given, jnp.array(weights))
        return output, *pull_back(d_given)

    for sizes in loads:
        with jax.default_matmul_precision("highest"):
            output, d_x, d_weights = (np.asarray(array, "f") for array in run(np.array(sizes, np.int32)))
        used = sum(sizes)
        operands = (array.astype("f") for array in (x[:used], weights, d_output[:used]))
        yield np.repeat(np.arange(5), sizes), *operands, (output[:used], d_x[:used], d_weights)


def by_numpy(groups, x, weights, d_output, near=lambda array, role, summed: array):
    return (
        np.einsum("ri,rio->ro", near(x, "x", 1), near(weights, "weights", 1)[groups]),
        np.einsum("ro,rio->ri", near(d_output, "gradient", 1), near(weights, "weights", 2)[groups]),
        np.einsum("rg,ri,ro->gio", np.eye(5)[groups], near(x, "x", 0), near(d_output, "gradient", 0)),
    )


@pytest.mark.parametrize(
    ("kernel", "rows"), [("small tiles", 300), ("small tiles", 320), ("large tiles", 300), ("megablox", 300)]
)
def test_grouped_matmuls_match_numpy_for_uneven_empty_and_unused_groups(kernel, rows):
    """From 64 rows for each group, small tiles start with a batched matmul too."""
    for *operands, found in results(tuned(kernel), [*LOADS, [64, 65, 63, 0, rows - 192]], rows=rows):
        for ours, wanted in zip(found, by_numpy(*operands), strict=True):
            np.testing.assert_allclose(ours, wanted, atol=2e-4)


@pytest.mark.parametrize("widths", [(12, 7), (7, 12)])
def test_tokamax_is_given_no_nan_in_a_tile_that_it_reads(widths, monkeypatch):
    """Its kernel for the weights' gradient reads whole tiles of 128 rows, and masks one operand by multiplying it."""

    def member(x, sizes):
        return (jnp.arange(len(x))[:, None] >= sizes.cumsum() - sizes) & (jnp.arange(len(x))[:, None] < sizes.cumsum())

    def matmul(x, weights, sizes):
        own = member(x, sizes)
        return jnp.where(own.any(1)[:, None], jnp.einsum("rg,ri,gio->ro", own, x, weights), jnp.nan)

    def weight_gradient(x, y, sizes):
        assert x.shape[1] == min(widths)  # The one that it transposes.
        read = jnp.arange(len(x))[:, None] < -(-sizes.sum() // 128) * 128
        return jnp.einsum("rg,ri,ro->gio", member(x, sizes), jnp.where(read, x, 0), jnp.where(read, y, 0))

    library = SimpleNamespace(has_weight_gradient=lambda: True, grouped_matmul=matmul, weight_gradient=weight_gradient)
    monkeypatch.setattr(kernels, "tokamax_experts", library, raising=False)
    for *operands, found in results(tuned("tokamax"), [*LOADS, [1, 0, 100, 20, 8], [0, 3, 0, 0, 0]], *widths):
        for ours, wanted in zip(found, by_numpy(*operands), strict=True):
            np.testing.assert_allclose(ours, wanted, atol=2e-4)


@pytest.mark.gpu_only
@pytest.mark.parametrize("experts", ["tokamax", "large tiles"])
def test_a_gpus_grouped_matmuls_match_numpy(experts):
    for *operands, found in results(tuned(experts), LOADS, 192, 320, "bfloat16"):
        for ours, wanted in zip(found, by_numpy(*operands), strict=True):
            np.testing.assert_allclose(ours, wanted, atol=0.01 * np.abs(wanted).max(initial=1))


@pytest.mark.parametrize(
    ("experts", "name", "forward", "backward"),
    [
        ("small tiles", "int8", "int8", "int8"),
        ("large tiles", "te_fp8_currentscaling", "e4m3", "e5m2"),
        ("megablox", "fp8", "e4m3", "e4m3"),
    ],
)
def test_quantized_matmuls_match_numpy(experts, name, forward, backward):
    def near(array, role, summed):
        return rounded(array, backward if role == "gradient" else forward, summed)

    for *operands, found in results(tuned(experts, name), LOADS[2:3]):
        for ours, wanted, exact in zip(found, by_numpy(*operands, near), by_numpy(*operands), strict=True):
            # An operand's largest entry lies on a tie in int8, which the last bit of the scale can tip.
            assert np.abs(ours - wanted).mean() < (0.8 if name == "int8" else 0.01) * np.abs(exact - wanted).mean()


@pytest.mark.cpu_only
@pytest.mark.parametrize("groups", [8, 128])
def test_the_batched_matmul_costs_what_its_rows_do_for_any_number_of_groups(groups):
    shapes = (jax.ShapeDtypeStruct(shape, "f4") for shape in ((8192, 256), (groups, 256, 256)))
    lowered = jax.jit(tuned("large tiles")).lower(*shapes, np.zeros(groups, np.int32))
    assert lowered.cost_analysis()["flops"] < 1.6 * 2 * 8192 * 256 * 256
    assert "x256x256x" not in lowered.as_text().replace(f"<{groups}x256x256x", "").replace("<1x256x256x", "")
