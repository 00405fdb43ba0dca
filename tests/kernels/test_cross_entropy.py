from functools import partial

import jax
import numpy as np
import pytest

from maxtext.kernels import cross_entropy, matmul, softmax
from maxtext.kernels.cross_entropy import reference, tiled
from maxtext.kernels.matmul import cpu_matmul
from tests.utils.test_helpers import program, tiny_config

pytestmark = pytest.mark.cpu_only
KERNELS = {"reference": reference, "tiled": partial(tiled, tiles=3)}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("tokens", [4, 16])
def test_zero_logits_give_the_logarithm_of_the_vocabulary_for_each_token(kernel, tokens):
    hidden, table = np.zeros((20, 5), np.float32), np.ones((8, 5), np.float32)
    sums = KERNELS[kernel](hidden, table, np.zeros(20, np.int32), np.arange(20) < tokens, 0.5, None)
    np.testing.assert_allclose(np.array(sums[:3]) / tokens, [2.0794 + 4.3241 / 2, 2.0794, 4.3241], rtol=1e-4)


@pytest.mark.parametrize(("z_weight", "cap"), [(0.0, None), (0.1, 3.0)])
def test_tiled_matches_reference(z_weight, cap):
    random = np.random.default_rng(0)
    hidden, table = random.normal(size=(50, 16)).astype("f4"), random.normal(size=(37, 16)).astype("f4")
    rest = random.integers(37, size=50), random.random(50) < 0.7, z_weight, cap

    def results(kernel):
        objective = jax.value_and_grad(lambda *inputs: 3 * kernel(*inputs, *rest).objective, argnums=(0, 1))
        return jax.tree.leaves(jax.jit(objective)(hidden, table))

    for ours, wanted in zip(results(KERNELS["tiled"]), results(reference), strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("width", [3, 9])
def test_the_cpu_matmul_has_the_usual_gradients(width):
    random = np.random.default_rng(0)
    x, weight, gradient = (random.normal(size=shape).astype("f4") for shape in ((7, 5), (5, width), (7, width)))
    d_x, d_weight = jax.vjp(cpu_matmul, x, weight)[1](gradient)
    np.testing.assert_allclose(d_x, gradient @ weight.T, atol=1e-5)
    np.testing.assert_allclose(d_weight, x.T @ gradient, atol=1e-5)


@pytest.mark.parametrize("lacks_bfloat16", [False, True])
def test_the_cpu_matmul_rounds_bfloat16_once_on_any_cpu(lacks_bfloat16, monkeypatch):
    monkeypatch.setattr(matmul, "_lacks_bfloat16", lambda: lacks_bfloat16)
    random = np.random.default_rng(0)
    # Sums of such products are exact in float32, and not in bfloat16.
    x, weight, gradient = (random.integers(-99, 99, shape) for shape in ((7, 5), (5, 9), (7, 9)))
    output, pull_back = jax.vjp(cpu_matmul, x.astype("bfloat16"), weight.astype("bfloat16"))
    found = output, *pull_back(gradient.astype("bfloat16"))
    for ours, exact in zip(found, (x @ weight, gradient @ weight.T, x.T @ gradient), strict=True):
        assert ours.dtype == "bfloat16" and ours.tolist() == exact.astype("bfloat16").tolist()


@pytest.mark.parametrize("width", [64, 256])
def test_a_weights_gradient_is_multiplied_in_bfloat16_wherever_a_bare_matmul_is(width, monkeypatch):
    monkeypatch.setattr(matmul, "_lacks_bfloat16", lambda: False)

    def widens_an_operand(multiply, left_shape):
        left, right = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in (left_shape, (512, 128)))
        text = jax.jit(multiply).lower(left, right).compile().as_text()
        return "f32[512,128]" in text or "f32[128,512]" in text

    assert widens_an_operand(matmul.tn, (512, width)) == widens_an_operand(matmul.nn, (width, 512))


@pytest.mark.slow
def test_the_step_never_holds_all_logits():
    built = program(tiny_config(vocab_size=2**17, max_target_length=2048, per_device_batch_size=1, scan_layers=True))
    all_logits = 4 * 2048 * 2**17
    assert built.trace_train_step().lower().compile().memory_analysis().temp_size_in_bytes < all_logits / 2


@pytest.mark.parametrize("spread", [1, 100])  # With 100, most logits would overflow when shifted by the target's.
@pytest.mark.parametrize(("z_weight", "cap"), [(0.0, None), (0.01, 90.0)])
def test_a_gpus_single_read_gives_numpys_loss_and_gradients(spread, z_weight, cap, monkeypatch):
    monkeypatch.setattr(cross_entropy, "exponentials", softmax.shifted_by_guess)
    monkeypatch.setattr(softmax, "WIDEST_BLOCK", 8)
    random = np.random.default_rng(0)
    hidden, table = random.normal(size=(20, 4)).astype("f4"), spread * random.normal(size=(35, 4)).astype("f4")
    targets, weights = random.integers(35, size=20), (np.arange(20) < 8) * 0.5  # The second tile counts no token.

    logits = hidden.astype("f8") @ table.T
    logits = cap * np.tanh(logits / cap) if cap else logits
    log_partition = np.logaddexp.reduce(logits, axis=1, keepdims=True)
    losses = (log_partition + z_weight * log_partition**2)[:, 0] - logits[np.arange(20), targets]
    d_logits = np.exp(logits - log_partition) * (1 + 2 * z_weight * log_partition) - np.eye(35)[targets]
    d_logits *= weights[:, None] * (1 - (logits / cap) ** 2 if cap else 1)

    objective = jax.value_and_grad(lambda *both: tiled(*both, targets, weights, z_weight, cap, 2).objective, (0, 1))
    loss, (d_hidden, d_table) = jax.jit(objective)(hidden, table)
    np.testing.assert_allclose(loss, weights @ losses, rtol=1e-5)
    np.testing.assert_allclose(d_hidden, d_logits @ table, atol=3e-5 * spread)
    np.testing.assert_allclose(d_table, d_logits.T @ hidden, atol=3e-5)
