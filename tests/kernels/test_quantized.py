import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from maxtext.kernels.quantized import quantized_matmul
from maxtext.specs.kernels import Quantization
from tests.utils.test_helpers import program, tiny_config

TYPES = {"int8": (None, 127.5), "e4m3": (ml_dtypes.float8_e4m3fn, 448), "e5m2": (ml_dtypes.float8_e5m2, 57344)}


def rounded(x, name, summed, limit=None):
    dtype, largest = TYPES[name]
    scale = np.float32(limit or np.abs(x).max(summed, keepdims=True)) / np.float32(largest)
    scaled = (x / scale).clip(-largest, largest)
    return (scaled.astype(dtype).astype("f") if dtype else scaled.round().clip(-128, 127)) * scale


@pytest.mark.parametrize(
    ("name", "forward", "backward", "limit"),
    [("int8", "int8", "int8", None), ("fp8", "e4m3", "e4m3", None), ("fp8_full", "e4m3", "e5m2", 2.0)],
)
def test_all_three_matmuls_against_numpy(name, forward, backward, limit):
    random = np.random.default_rng(0)
    x, weight, gradient = (random.normal(size=shape).astype("f") for shape in ((2, 9, 16), (16, 12), (2, 9, 12)))
    method = f"fixed,-{limit},{limit}" if limit else "absmax"
    output, pull = jax.vjp(lambda *both: quantized_matmul(Quantization(name, method, method), *both), x, weight)
    expected = (
        rounded(x, forward, 2, limit) @ rounded(weight, forward, 0, limit),
        rounded(gradient, backward, 2) @ rounded(weight, forward, 1, limit).T,
        np.einsum("rti,rto->io", rounded(x, forward, (0, 1), limit), rounded(gradient, backward, (0, 1))),
    )
    exact = x @ weight, gradient @ weight.T, np.einsum("rti,rto->io", x, gradient)
    for ours, theirs, unrounded in zip((output, *pull(jnp.array(gradient))), expected, exact, strict=True):
        # An operand's largest entry lies on a tie in int8, which the last bit of the scale can tip.
        assert np.abs(ours - theirs).mean() < (0.8 if name == "int8" else 0.01) * np.abs(unrounded - theirs).mean()


def test_every_projection_of_a_step_is_quantized():
    text = program(tiny_config(quantization="int8", scan_layers=True)).trace_train_step().lower().as_text()
    assert sum("dot_general" in line and line.count("xi8>") == 2 for line in text.splitlines()) == 7 * 3


@pytest.mark.parametrize("sparse", [True, False])
def test_routed_experts_are_quantized_too(sparse):
    config = tiny_config(quantization="int8", scan_layers=True, num_experts=4, sparse_matmul=sparse)
    text = program(config).trace_train_step().lower().as_text()
    matmuls = [line for line in text.splitlines() if "dot_general" in line and "x48x" in line.replace("<48x", "x48x")]
    assert len(matmuls) >= 3
    assert all(line.count("xi8>") == 2 for line in matmuls)  # Only an expert has a dimension of 48.
