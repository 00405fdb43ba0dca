"""No layout changes the loss or a gradient."""

import random

import jax
import numpy as np
import pytest

from maxtext.data.batch import assemble
from maxtext.errors import InputError
from maxtext.specs.layout import layout
from maxtext.specs.model import model_spec
from maxtext.specs.tuning import tune
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.step import summed_gradients
from tests.utils.test_helpers import tiny_config

ROWS = 8
PACKED = {"max_segments_per_seq": 3, "z_loss_multiplier": 0.01, "scan_layers": True, "base_num_decoder_layers": 4}
PACKED |= {"fold_query_scale": False}
MODELS = {
    "dense": PACKED | {"attention_pattern": "LG", "sliding_window_size": 5, "use_qk_norm": True},
    "moe": PACKED | {"num_experts": 4, "num_experts_per_tok": 2, "load_balance_loss_weight": 0.1, "shared_experts": 1},
}
ODD_SHARED = MODELS["moe"] | {"base_shared_mlp_dim": 33, "ici_tensor_parallelism": 2}
AXES = ["data", "fsdp", "fsdp_transpose", "context", "tensor", "tensor_sequence", "pipeline"]


def loss_and_gradients(settings, devices):
    config = tiny_config(
        **{"ici_fsdp_parallelism": 1, "dcn_data_parallelism": 1, "per_device_batch_size": ROWS / devices} | settings
    )
    built, draws = Program(config, jax.devices()[:devices]), np.random.default_rng(0)
    rows = [[draws.integers(0, 264, size) for size in draws.integers(2, 12, 3)] for _ in range(ROWS)]
    batch = built.place(assemble(rows, built.layout.global_batch, config.max_target_length, config.packed))
    params = {
        name: draws.normal(size=x.shape).astype("f") * 0.1 + name.endswith("scale") for name, x in built.weights.items()
    }
    params = jax.device_put(params, built.shardings.params)
    step = jax.jit(lambda *inputs: summed_gradients(built.model, built.loss, *inputs, jax.random.key(0)))
    return jax.device_get(step(params, batch))


def assert_same(found, expected):
    def close(path, ours, theirs):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max(), err_msg=str(path))

    jax.tree.map_with_path(close, found, expected)


def drawn(seed):
    """A model, and a layout of eight devices that can hold it."""
    draws = random.Random(seed)
    name = list(MODELS)[seed % 2]
    while True:
        settings = {}
        for axis in draws.choices(AXES + ["expert"] * 2 * (name == "moe"), k=3):
            key = f"{draws.choice(['ici', 'ici', 'dcn'])}_{axis}_parallelism"
            settings[key] = 2 * settings.get(key, 1)
        options = {
            "tensor": {"use_collective_matmul": draws.random() < 0.5, "num_vocab_tiling": draws.choice([1, 2])},
            "context": {"context_parallel_strategy": draws.choice(["auto", "all_gather"])},
            "pipeline": {"num_pipeline_repeats": draws.choice([1, 2]), "remat_policy": draws.choice(["none", "full"])},
        }
        for axis, more in options.items():
            settings |= more if any(axis in key for key in settings) else {}
        tensor = np.prod([size for key, size in settings.items() if "tensor" in key])
        stages = np.prod([size for key, size in settings.items() if "_pipeline_" in key])
        if tensor <= 4 and stages <= 4 and np.prod([size for key, size in settings.items() if "expert" in key]) <= 4:
            return name, settings


@pytest.fixture(scope="module")
def on_one_device():
    known = {}
    return lambda name: known.get(name) or known.setdefault(name, loss_and_gradients(MODELS[name], 1))


@pytest.mark.cpu_only
@pytest.mark.parametrize("seed", [*(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3)), 6])
def test_drawn_layouts(seed, on_one_device, eight_devices):
    name, settings = drawn(seed)
    assert_same(eight_devices(loss_and_gradients, MODELS[name] | settings, 8), on_one_device(name))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ici_tensor_parallelism": 8}, r"ici_tensor_parallelism=8 must divide base_num_query_heads=4.*\[1, 2, 4\]"),
        ({"ici_context_parallelism": 4, "max_target_length": 30}, "ici_context_parallelism=4 must divide max_target"),
        ({"ici_context_parallelism": 8, "context_parallel_strategy": "ulysses"}, "divide base_num_query_heads"),
        ({"ici_pipeline_parallelism": 4}, r"ici_pipeline_parallelism=4 must divide the 2 layers.*\[1, 2\]"),
        ({"ici_pipeline_parallelism": 2, "num_pipeline_repeats": 2}, "num_pipeline_repeats x"),
        ({"ici_pipeline_parallelism": 2, "num_pipeline_microbatches": 3}, r"microbatches=3.*\[1, 2, 4, 8\]"),
        ({"ici_tensor_parallelism": 2, "per_device_batch_size": 0.25}, "per_device_batch_size=0.25.*multiple of 0.5"),
        (
            {"use_collective_matmul": True, "ici_tensor_parallelism": 4, "head_dim": 2, "base_num_kv_heads": 1},
            "kv_heads",
        ),
        (ODD_SHARED | {"use_collective_matmul": True}, "must divide shared_experts x base_shared_mlp_dim=33"),
        (ODD_SHARED | {"dtype": "bfloat16", "gradient_reduce_dtype": "float32"}, "base_shared_mlp_dim=33"),
        ({"use_collective_matmul": True}, "needs ici_tensor_parallelism"),
        ({"quantization": "int8", "act_quantization_calibration_method": "fixed,-1,2"}, "act_quantization"),
        (
            {"use_te_comm_gemm_overlap": True, "quantization": "te_nvfp4"},
            r"(?s)gpu_multiprocess.*ici_tensor_sequence_parallelism.*quantization=te_no_quant.*dtype=bfloat16",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_sizes_that_would(settings, message):
    with pytest.raises(InputError, match=message):
        config = tiny_config(**settings)
        tune(config, model_spec(config), "cpu", layout=layout(config, 8, 1))


def test_the_compiler_may_split_a_shared_expert_unevenly():
    config = tiny_config(**ODD_SHARED, gradient_reduce_dtype="float32")  # As dtype is, so nothing is summed by hand.
    tune(config, model_spec(config), "cpu", layout=layout(config, 8, 1))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("moe", {"dcn_data_parallelism": 2, "ici_expert_parallelism": 2, "per_device_batch_size": 1}),
        ("dense", {"dcn_data_parallelism": 2, "ici_pipeline_parallelism": 2, "per_device_batch_size": 1}),
    ],
)
@pytest.mark.slow
def test_data_replicas_that_accumulate_their_own_micro_batches(name, settings, eight_devices):
    job = MODELS[name] | {"gradient_accumulation_steps": 2, "load_balance_group_seqs": 4}
    alone = loss_and_gradients(job | {"per_device_batch_size": 4}, 1)
    assert_same(eight_devices(loss_and_gradients, job | settings, 4), alone)


@pytest.mark.cpu_only
@pytest.mark.slow
def test_stages_that_divide_only_the_layers_trade_them(eight_devices):
    job = MODELS["dense"] | {"base_num_decoder_layers": 6, "attention_pattern": "G", "base_mlp_dim": 40}
    staged = {"ici_pipeline_parallelism": 3, "num_pipeline_repeats": 2, "per_device_batch_size": 3}
    found, alone = eight_devices(loss_and_gradients, job | staged, 3), loss_and_gradients(job, 1)
    assert_same(found[:2], alone[:2])


@pytest.mark.cpu_only
@pytest.mark.slow
def test_gradients_can_be_summed_in_float32(eight_devices):
    wide = {"gradient_reduce_dtype": "float32"}
    job = MODELS["moe"] | {"dtype": "bfloat16", "ici_fsdp_parallelism": 2, "ici_tensor_parallelism": 2}
    job |= {"num_experts_per_tok": 4}  # So that no choice can flip.
    exact, found = (
        loss_and_gradients(job | {"dtype": "float32", "ici_fsdp_parallelism": 1, "ici_tensor_parallelism": 1}, 1)[0],
        eight_devices(loss_and_gradients, job | wide, 4)[0],
    )
    for name, gradient in found.items():
        assert np.linalg.norm(gradient - exact[name]) < 0.1 * np.linalg.norm(exact[name]), name
        assert (gradient != gradient.astype("bfloat16")).any(), name  # A bfloat16 sum would have no further bits.


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"per_device_batch_size": 64}, (8, 8, 6)),  # 3 / (8 x 6 + 3) is under 8%.
        ({"per_device_batch_size": 64, "num_pipeline_microbatches": 128}, (16, 8, 6)),
        ({"per_device_batch_size": 64, "num_pipeline_repeats": 1}, (16, 16, 1)),
        ({"per_device_batch_size": 64, "rows_per_pass": 64, "num_pipeline_microbatches": 64}, (64, 64, 1)),
        ({"per_device_batch_size": 1}, (4, 4, 12)),
        ({"per_device_batch_size": 1, "attention_pattern": "LLG", "sliding_window_size": 4}, (4, 4, 4)),
    ],
)
def test_a_pipelines_micro_batch_count_is_bounded_by_its_stages(settings, expected):
    config = tiny_config(ici_pipeline_parallelism=4, base_num_decoder_layers=48, max_target_length=2**14, **settings)
    found = tune(config, model_spec(config), "gpu", layout=layout(config, 4, 1))
    assert (found.rows_per_pass, found.pipeline.microbatches, found.pipeline.repeats) == expected
