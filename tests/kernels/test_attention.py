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


def operands(length, packed, spread=1.0, dim=16, dtype=jnp.float32, value_dim=None):
    random = np.random.default_rng(length)
    shapes = (4, dim), (2, dim), (2, value_dim or dim)
    query, key, value = (jnp.asarray(random.normal(size=(2, length, *shape)), dtype) for shape in shapes)
    segments = 1 + np.sort(random.integers(3, size=(2, length)), axis=1).astype(np.int32)
    segments[1, -9:] = 0
    return query * spread, key, value, segments if packed else None


def output_and_gradients(kernel, query, key, value, segments):
    def run(query, key, value):
        output, pull_back = jax.vjp(lambda *inputs: kernel(*inputs, segments), query, key, value)
        return output, *pull_back(jnp.cos(jnp.arange(output.size)).reshape(output.shape).astype(output.dtype))

    with jax.default_matmul_precision("highest"):
        return [np.asarray(array, np.float32) for array in jax.jit(run)(query, key, value)]


def assert_matches_reference(kernel, inputs, window, cap, tolerance):
    got = output_and_gradients(partial(kernel, window=window, cap=cap), *inputs)
    wanted = output_and_gradients(partial(dot_product, window=window, cap=cap), *inputs)
    for ours, reference in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours, reference, atol=tolerance * np.abs(reference).max())


def test_the_reference_kernel_matches_numpy_with_scores_beyond_the_cap():
    query, key, value, segments = operands(40, packed=True, spread=20)
    assert np.abs(np.einsum("bqd,bkd->bqk", query[:, :, 0], key[:, :, 0])).max() > 100
    output = output_and_gradients(partial(dot_product, window=11, cap=50.0), query, key, value, segments)[0]
    for row in range(2):
        exact = (np.asarray(array[row], np.float64) for array in (query, key, value))
        np.testing.assert_allclose(output[row], decoder.attention(*exact, segments[row], 11, 50.0), atol=5e-5)


@pytest.mark.parametrize(("case", "keep"), [*((case, 1024) for case in CASES), ("everything", 0)])
def test_blocked_matches_reference(case, keep, monkeypatch):
    monkeypatch.setattr(blocked_attention, "KEEP_WEIGHTS_UP_TO", keep)
    packed, window, cap = CASES[case].values()
    inputs = operands(300, packed, spread=8 if cap else 1, value_dim=16 if keep else 8)
    assert_matches_reference(blocked_attention.blocked, inputs, window, cap, 2e-5)


@pytest.mark.parametrize(("case", "fused"), [("causal", False), ("window", True), ("everything", False)])
def test_splash_matches_reference(case, fused):
    packed, window, cap = CASES[case].values()
    config = tiny_config(max_target_length=200, sa_block_q=128, sa_block_kv_dkv=128, sa_use_fused_bwd_kernel=fused)
    tiles = tune(config, model_spec(config), "tpu").splash
    on_tpu = jax.default_backend() == "tpu"
    kernel = partial(splash, tiles=tiles, interpret=not on_tpu)
    assert_matches_reference(
        kernel, operands(200, packed, spread=8 if cap else 1), window, cap, 3e-2 if on_tpu else 2e-5
    )


@pytest.mark.cpu_only
def test_blocked_skips_the_masked_work():
    def flops(kernel, window):
        lowered = jax.jit(partial(kernel, window=window, cap=None)).lower(*operands(1024, packed=False))
        return lowered.cost_analysis()["flops"]

    assert flops(blocked_attention.blocked, None) < 0.6 * flops(dot_product, None)
    assert flops(blocked_attention.blocked, 128) < 0.3 * flops(dot_product, 128)


@pytest.mark.gpu_only
@pytest.mark.parametrize(("packed", "window"), [(False, None), (False, 70), (True, None), (True, 70)])
def test_cudnn_matches_reference(packed, window):
    assert_matches_reference(cudnn, operands(256, packed, 0.125, dim=64, dtype=jnp.bfloat16), window, None, 3e-2)


@pytest.mark.gpu_only
@pytest.mark.parametrize(
    ("case", "dim", "value_dim", "whole_up_to"),
    [
        ("causal", 128, 128, 8192),
        ("window", 192, 128, 8192),
        ("everything", 256, 256, 8192),
        ("everything", 128, 128, 0),
    ],
)
def test_tokamax_matches_reference(case, dim, value_dim, whole_up_to, monkeypatch):
    from maxtext.kernels import tokamax_gpu

    monkeypatch.setattr(tokamax_gpu, "WHOLE_BACKWARD_UP_TO", whole_up_to)
    monkeypatch.setattr(tokamax_gpu, "BLOCK", 256)
    packed, window, cap = CASES[case].values()
    inputs = operands(1000, packed, (8 if cap else 1) * dim**-0.5, dim, jnp.bfloat16, value_dim)
    assert_matches_reference(tokamax_gpu.attention, inputs, window, cap, 3e-2)


def flash_backward(statistics, output, d_output, query, key, value, *, mask, logits_soft_cap, **others):
    """As in the kernels, each weight comes from the sequence's statistics, and so needs no other key."""

    def linearised(query, key, value):
        key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
        scores = jnp.einsum("rqhd,rkhd->rhqk", query, key)
        scores = logits_soft_cap * jnp.tanh(scores / logits_soft_cap) if logits_soft_cap else scores
        scores = jnp.where(mask.as_array(query.shape[1], key.shape[1]), scores, -jnp.inf)
        weights = jnp.exp(scores - statistics[0][..., None]) / statistics[1][..., None]
        gains = (
            jnp.einsum("rqhd,rkhd->rhqk", d_output, value) - jnp.einsum("rqhd,rqhd->rhq", d_output, output)[..., None]
        )
        return (weights * gains).sum()

    return dict(zip("qkv", jax.grad(linearised, (0, 1, 2))(query, key, value), strict=True))


@pytest.fixture
def tokamax_in_xla(monkeypatch):
    """Returns our Tokamax wrapper with XLA versions of the library's two kernels, in blocks of 16."""
    base = pytest.importorskip("tokamax._src.ops.attention.base")
    from maxtext.kernels import tokamax_gpu

    reference = base.DotProductAttention(vjp=flash_backward)
    monkeypatch.setattr(tokamax_gpu, "flash_attention", lambda head_dim: reference)
    monkeypatch.setattr(tokamax_gpu, "BLOCK", 16)
    return tokamax_gpu


@pytest.mark.cpu_only
@pytest.mark.parametrize(("packed", "window", "whole_up_to"), [(True, 20, 99), (True, None, 0), (False, 20, 0)])
def test_ranges_of_keys_are_the_mask_in_whole_sequences_and_by_block(
    packed, window, whole_up_to, tokamax_in_xla, monkeypatch
):
    monkeypatch.setattr(tokamax_in_xla, "WHOLE_BACKWARD_UP_TO", whole_up_to)
    assert_matches_reference(tokamax_in_xla.attention, operands(70, packed, 8, value_dim=8), window, 50.0, 2e-5)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["dot_product", "blocked", "splash", "tokamax"])
def test_a_sink_takes_its_share_of_the_softmax_and_has_its_gradient(name, request):
    config = tiny_config(max_target_length=40)
    kernel = {"dot_product": dot_product, "blocked": blocked_attention.blocked}.get(name)
    kernel = kernel or partial(splash, tiles=tune(config, model_spec(config), "tpu").splash, interpret=True)
    kernel = request.getfixturevalue("tokamax_in_xla").attention if name == "tokamax" else kernel
    *arrays, segments = operands(40, packed=True)

    def defined(query, key, value, segments, window, cap, sinks):
        key, value = jnp.repeat(key, 2, 2), jnp.repeat(value, 2, 2)
        back = np.arange(40)[:, None] - np.arange(40)
        seen = (back >= 0) & (back < window) & (segments[:, :, None] == segments[:, None])
        weights = jnp.exp(jnp.einsum("rqhd,rkhd->rhqk", query, key)) * seen[:, None]
        return jnp.einsum("rhqk,rkhd->rqhd", weights / (weights.sum(3) + jnp.exp(sinks)[:, None])[..., None], value)

    def results(kernel):
        def run(*inputs):
            output, pull_back = jax.vjp(lambda *x: kernel(*x[:3], segments, 9, None, sinks=x[3]), *inputs)
            return output, *pull_back(jnp.cos(output))

        return jax.jit(run)(*arrays, jnp.array([-2.0, 0, 5, 20]))

    for ours, wanted in zip(results(kernel), results(defined), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=2e-5 * np.abs(wanted).max())


@pytest.mark.cpu_only
def test_queries_may_stand_anywhere_in_the_sequence_and_meet_only_the_blocks_they_see(tokamax_in_xla, monkeypatch):
    positions, blocks, gradients = np.r_[16:32, 80:96], [], tokamax_in_xla._gradients
    monkeypatch.setattr(tokamax_in_xla, "WHOLE_BACKWARD_UP_TO", 0)
    monkeypatch.setattr(
        tokamax_in_xla, "_gradients", lambda *all: jax.debug.callback(lambda: blocks.append(1)) or gradients(*all)
    )
    inputs = *operands(96, packed=False)[:3], np.tile(np.repeat([1, 2], [70, 26]), (2, 1))
    ours = output_and_gradients(
        lambda q, *rest: tokamax_in_xla.attention(q[:, positions], *rest, None, None, positions), *inputs
    )
    reference = output_and_gradients(lambda *all: dot_product(*all, None, None)[:, positions], *inputs)
    for found, wanted in zip(ours, reference, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert len(blocks) == 4  # Of 12: keys 0 to 32 for the first queries, and 64 to 96 for the others.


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

    for policy, runs in (("minimal_with_context", 1), ("minimal", 2)):
        built = program(tiny_config(dtype="bfloat16", head_dim=64, remat_policy=policy))
        assert str(built.trace_train_step().jaxpr).count("dot_product_attention_fwd") == runs
