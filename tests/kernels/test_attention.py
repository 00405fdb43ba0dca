from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.kernels import blocked_attention
from maxtext.kernels.attention import cudnn, dot_product
from maxtext.kernels.splash_attention import splash
from maxtext.specs.model import model_spec
from maxtext.specs.tuning import tune
from tests.reference import decoder
from tests.utils.test_helpers import program, tiny_config

CASES = {
    "causal": {"packed": False, "window": None, "cap": None},
    "window": {"packed": False, "window": 70, "cap": None},
    "everything": {"packed": True, "window": 130, "cap": 50.0},
}


def operands(length, packed, spread=1.0, dim=16, dtype=jnp.float32):
    random = np.random.default_rng(length)
    query, key, value = (jnp.asarray(random.normal(size=(2, length, heads, dim)), dtype) for heads in (4, 2, 2))
    segments = 1 + np.sort(random.integers(3, size=(2, length)), axis=1).astype(np.int32)
    segments[1, -9:] = 0
    return query * spread, key, value, segments if packed else None


def output_and_gradients(kernel, query, key, value, segments):
    def run(query, key, value):
        output, pull_back = jax.vjp(lambda *inputs: kernel(*inputs, segments), query, key, value)
        return output, *pull_back(jnp.cos(jnp.arange(output.size)).reshape(output.shape).astype(output.dtype))

    with jax.default_matmul_precision("highest"):
        return [np.asarray(array, np.float32) for array in jax.jit(run)(query, key, value)]


def assert_matches_plain(kernel, inputs, window, cap, tolerance):
    got = output_and_gradients(partial(kernel, window=window, cap=cap), *inputs)
    wanted = output_and_gradients(partial(dot_product, window=window, cap=cap), *inputs)
    for ours, plain in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours, plain, atol=tolerance * np.abs(plain).max())


def test_the_plain_kernel_matches_numpy_with_scores_beyond_the_cap():
    query, key, value, segments = operands(40, packed=True, spread=20)
    assert np.abs(np.einsum("bqd,bkd->bqk", query[:, :, 0], key[:, :, 0])).max() > 100
    output = output_and_gradients(partial(dot_product, window=11, cap=50.0), query, key, value, segments)[0]
    for row in range(2):
        exact = (np.asarray(array[row], np.float64) for array in (query, key, value))
        np.testing.assert_allclose(output[row], decoder.attention(*exact, segments[row], 11, 50.0), atol=5e-5)


@pytest.mark.parametrize(("case", "keep"), [*((case, 1024) for case in CASES), ("everything", 0)])
def test_blocked_matches_plain(case, keep, monkeypatch):
    monkeypatch.setattr(blocked_attention, "KEEP_WEIGHTS_UP_TO", keep)
    packed, window, cap = CASES[case].values()
    assert_matches_plain(blocked_attention.blocked, operands(300, packed, spread=8 if cap else 1), window, cap, 2e-5)


@pytest.mark.parametrize(("case", "fused"), [("causal", False), ("window", True), ("everything", False)])
def test_splash_matches_plain(case, fused):
    packed, window, cap = CASES[case].values()
    config = tiny_config(max_target_length=200, sa_block_q=128, sa_block_kv_dkv=128, sa_use_fused_bwd_kernel=fused)
    tiles = tune(config, model_spec(config), "tpu").splash
    on_tpu = jax.default_backend() == "tpu"
    kernel = partial(splash, tiles=tiles, interpret=not on_tpu)
    assert_matches_plain(kernel, operands(200, packed, spread=8 if cap else 1), window, cap, 3e-2 if on_tpu else 2e-5)


@pytest.mark.cpu_only
def test_blocked_skips_the_masked_work():
    def flops(kernel, window):
        lowered = jax.jit(partial(kernel, window=window, cap=None)).lower(*operands(1024, packed=False))
        return lowered.cost_analysis()["flops"]

    assert flops(blocked_attention.blocked, None) < 0.6 * flops(dot_product, None)
    assert flops(blocked_attention.blocked, 128) < 0.3 * flops(dot_product, 128)


@pytest.mark.gpu_only
@pytest.mark.parametrize(("packed", "window"), [(False, None), (False, 70), (True, None), (True, 70)])
def test_cudnn_matches_plain(packed, window):
    assert_matches_plain(cudnn, operands(256, packed, 0.125, dim=64, dtype=jnp.bfloat16), window, None, 3e-2)


@pytest.mark.cpu_only
def test_the_gpu_step_lowers_to_cudnn_forward_and_backward(monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as library

    from maxtext.trainers.pre_train import program as module

    monkeypatch.setattr(library, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(module, "tune", lambda config, spec, *rest: tune(config, spec, "gpu"))
    built = program(tiny_config(dtype="bfloat16", head_dim=64, max_segments_per_seq=2))
    text = built.trace_train_step().lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmha" in text or "CustomSPMDPartitioning" in text
    assert "dot_product_attention_bwd" in str(built.trace_train_step().jaxpr)
