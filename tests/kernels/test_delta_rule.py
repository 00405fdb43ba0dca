from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from maxtext.errors import InputError
from maxtext.kernels.delta_rule import chunked, delta_rule, recurrent
from maxtext.specs.hardware import chips
from maxtext.specs.model import model_spec
from maxtext.specs.tuning import tune
from tests.reference import experts as reference
from tests.utils.test_helpers import tiny_config

FOR_TOKAMAX = {"dtype": "bfloat16", "kda_key_dim": 128, "kda_allow_negative_eigenvalues": False}


def tuning(chip="v6e", has_tokamax=True, **settings):
    config = tiny_config(attention_pattern="KG", **FOR_TOKAMAX | settings)
    return tune(config, model_spec(config), chips()[chip].platform, chip=chips()[chip], has_tokamax=has_tokamax)


def operands(rows, length, heads, key_dim, value_dim, decay):
    random = np.random.default_rng(0)
    query, key, value = (random.normal(size=(rows, length, heads, dim)) for dim in (key_dim, key_dim, value_dim))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    log_decay, beta = -decay * random.random(key.shape) ** 8, 2 * random.random((rows, length, heads, 1))
    return [array.astype("f4") for array in (query, key, value, log_decay, beta)]


def with_gradients(rule):
    def run(*inputs):
        with jax.default_matmul_precision("highest"):
            output, pull_back = jax.vjp(rule, *inputs)
            return output, *pull_back(jnp.cos(np.arange(output.size, dtype="f4")).reshape(output.shape))

    return jax.jit(run)


def test_the_chunked_delta_rule_matches_the_recurrence_and_numpy():
    # Five chunks, the last cut short, in groups of two.
    ours, by_token = with_gradients(partial(chunked, size=8, at_once=40)), with_gradients(recurrent)
    for decay in (0.05, 300.0):
        inputs = operands(1, 37, 2, 6, 10, decay)
        got, by_numpy = ours(*inputs), reference.delta_rule(*(array[0, :, 1].astype("f8") for array in inputs))
        np.testing.assert_allclose(got[0][0, :, 1], by_numpy, atol=5e-5)
        for one, other in zip(got, by_token(*inputs), strict=True):
            np.testing.assert_allclose(one, other, atol=1e-4 * np.abs(other).max(), equal_nan=False)


def test_one_decay_a_head_and_shared_keys_are_the_same_rule():
    def spelled_out(query, key, value, log_decay, beta):
        query, key = (jnp.repeat(x, 2, axis=2) for x in (query, key))
        return recurrent(query, key, value, jnp.broadcast_to(log_decay, key.shape), beta)

    query, key, value, log_decay, beta = operands(1, 137, 4, 6, 10, 30.0)
    log_decay[:, :, 0] /= 1000  # This head remembers across chunks.
    log_decay[:, 11] = -1e4  # A document starts. The small decays after it must not drown.
    inputs = query[:, :, :2], key[:, :, :2], value, log_decay[..., :1], beta
    found, wanted = (with_gradients(rule)(*inputs) for rule in (partial(chunked, size=64), spelled_out))
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5 * np.abs(other).max(), equal_nan=False)


@pytest.mark.parametrize("size", [1, 4])
def test_each_document_starts_from_an_empty_state(size):
    inputs, segments = operands(1, 21, 1, 4, 6, 0.05), np.repeat([1, 2, 3, 4], [5, 1, 10, 5])
    rule = partial(delta_rule, segments=segments[None], tuning=tuning(kda_chunk_size=size))
    with jax.default_matmul_precision("highest"):
        output = jax.jit(rule)(*inputs)
    alone = [reference.delta_rule(*(array[0, segments == n, 0] for array in inputs)) for n in (1, 2, 3, 4)]
    np.testing.assert_allclose(output[0, :, 0], np.concatenate(alone), atol=2e-5)


def test_a_loop_over_chunks_has_two_matmuls_in_each_direction():
    def loops(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "scan" and equation.params["length"] == 7:
                yield equation.params["jaxpr"]
            for inner in jaxprs_in_params(equation.params):
                yield from loops(inner)

    def matmuls(loop):
        lowered = jax.jit(jaxpr_as_fun(loop)).trace(*loop.in_avals).lower(lowering_platforms=("cuda",))
        return lowered.as_text().count("dot_general")

    traced = with_gradients(partial(chunked, size=8)).trace(*operands(1, 56, 2, 6, 10, 1.0))
    assert [matmuls(loop) for loop in loops(traced.jaxpr)] == [2, 2]


@pytest.mark.parametrize(
    ("settings", "need"),
    [
        ({"chip": "v5p"}, "a TPU v6e or tpu7x"),
        ({"chip": "a100-40gb"}, "a TPU v6e or tpu7x"),
        ({"has_tokamax": False}, "the tpu extra"),
        ({"dtype": "float32"}, "dtype=bfloat16"),
        ({"kda_chunk_size": 32}, "kda_chunk_size=64"),
        ({"kda_key_dim": 64}, "kda_key_dim"),
        ({"kda_value_dim": 192}, "kda_value_dim"),
    ],
)
def test_where_tokamax_cannot_serve_auto_avoids_it_and_true_is_refused(settings, need):
    assert tuning(**settings).delta_kernel == "chunked"
    with pytest.raises(InputError, match=f"{need}.*use_tokamax_kda=auto"):
        tuning(use_tokamax_kda=True, **settings)


def test_a_cpu_takes_smaller_chunks_unless_their_size_is_given():
    def chunk(platform, **settings):
        config = tiny_config(attention_pattern="KG", **settings)
        return tune(config, model_spec(config), platform).delta_chunk

    assert [chunk(platform) for platform in ("cpu", "gpu", "tpu")] == [32, 64, 64]
    assert chunk("cpu", kda_chunk_size=64) == 64


def test_auto_takes_tokamax_only_for_a_beta_of_up_to_one():
    assert tuning().delta_kernel == tuning("tpu7x").delta_kernel == "tokamax"
    assert tuning(use_tokamax_kda=False) == replace(tuning(), delta_kernel="chunked")
    assert tuning(kda_allow_negative_eigenvalues=True).delta_kernel == "chunked"
    assert tuning(kda_allow_negative_eigenvalues=True, use_tokamax_kda=True).delta_kernel == "tokamax"


def test_hopper_and_blackwell_take_the_mosaic_kernel_where_it_can_serve():
    gdn = {"delta_type": "gdn", "kda_key_dim": None, "kda_allow_negative_eigenvalues": True}
    for settings in ({}, gdn, {"chip": "b200"}, {"kda_key_dim": 96}, {"use_tokamax_kda": False}):
        assert tuning(**{"chip": "h100"} | settings).delta_kernel == "mosaic", settings
    others = {"dtype": "float32"}, {"kda_chunk_size": 128}, gdn | {"gdn_chunk_size": 1}, {"kda_key_dim": 320}
    for settings in (*others, {"has_tokamax": False}, {"chip": "a100-40gb"}):
        assert tuning(**{"chip": "h100"} | settings).delta_kernel == "chunked", settings
    with pytest.raises(InputError, match="a TPU v6e or tpu7x"):
        tuning("h100", use_tokamax_kda=True)
